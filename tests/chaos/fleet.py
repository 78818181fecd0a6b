"""Learner processes that can be started cheaply, and signalled."""

import itertools
import multiprocessing
import os
import signal
import sys
from pathlib import Path

SESSION_TIMEOUT_S = 2

# Forking from a process that has the libraries loaded saves each learner a second of imports.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["streamsgd.cli", "streamsgd.services.learner"])


def _command_line(arguments: list[str], log: Path) -> None:
    from streamsgd.cli import main

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    sys.argv = ["streamsgd", *arguments]
    main()


class Fleet:
    def __init__(self, arguments: list[str], logs: Path) -> None:
        self.running: dict[str, multiprocessing.Process] = {}
        self._leaving: dict[str, multiprocessing.Process] = {}
        self._arguments, self._logs = arguments, logs
        self._names = (f"learner{number}" for number in itertools.count())

    def start(self) -> None:
        name = next(self._names)
        config = self._logs / f"{name}.properties"
        config.write_text(f"client.id={name}\nsession.timeout.ms={SESSION_TIMEOUT_S * 1000}\n")
        arguments = [*self._arguments, "--kafka-config", str(config)]
        process = _processes.Process(target=_command_line, args=(arguments, self._log(name)))
        process.start()
        self.running[name] = process

    def signal(self, name: str, number: int) -> None:
        if (process := self.running.get(name)) and process.is_alive():
            os.kill(process.pid, number)

    def kill(self, name: str) -> None:
        process = self.running.pop(name)
        process.kill()
        process.join()

    def ask_to_leave(self, name: str) -> None:
        self.signal(name, signal.SIGTERM)
        self._leaving[name] = self.running.pop(name)

    def failures(self, leave_within_s: float = 0) -> list[str]:
        """Learners that ended unasked, or did not end well when they were asked."""
        failed = {name: p.exitcode for name, p in self.running.items() if not p.is_alive()}
        for name, process in list(self._leaving.items()):
            process.join(leave_within_s)
            if process.exitcode == 0:
                del self._leaving[name]
            elif process.exitcode is not None or leave_within_s:
                failed[name] = process.exitcode
        return [
            f"{name} has exit status {status}: {self._log(name).read_text()[-1500:]}"
            for name, status in failed.items()
        ]

    def close(self) -> None:
        for process in [*self.running.values(), *self._leaving.values()]:
            process.kill()
            process.join()

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"
