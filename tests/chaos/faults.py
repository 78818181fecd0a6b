"""The faults. The seed decides their kinds and order; the machine decides where they land."""

import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from streamsgd.services.broker import LocalBroker
from tests.chaos.fleet import SESSION_TIMEOUT_S, Fleet
from tests.chaos.proxy import COMMIT_OFFSETS, END_TRANSACTION, PRODUCE, Delivery, Proxy
from tests.support.brokers import ThreeBrokers

LEARNERS = 3
# In every hundred. Those that take long to mend are rare.
SHARES = {
    "connections cut": 17,
    "cut inside a transaction": 20,
    "commit lost": 10,
    "commit delivered late": 10,
    "answer to a commit lost": 12,
    "SIGSTOP, briefly": 13,
    "SIGSTOP, until replaced": 4,
    "SIGKILL": 7,
    "learner joins or leaves": 5,
    "broker paused": 1,
    "broker killed": 1,
}
OF_A_GROUP = ("SIGSTOP, until replaced", "learner joins or leaves")
_STALL_S = 90
_AMBUSH_S = 2.0
_BROKER_PAUSE_S = 4.0  # its partitions move meanwhile, and it wakes believing that it leads them


def kinds_of(seed: int) -> Iterator[str]:
    """Each kind once, so that a short run has them all, and then in their shares."""
    shuffler, deck = random.Random(seed), list(SHARES)
    while True:
        shuffler.shuffle(deck)
        yield from deck
        deck = [kind for kind, share in SHARES.items() for _ in range(share)]


class Stalled(Exception):
    pass


class Faults:
    """Each hits a learner that has committed since it was last hit. Others may still be down."""

    def __init__(self, fleet: Fleet, proxy: Proxy, cluster: ThreeBrokers, seed: int) -> None:
        self._fleet, self._proxy, self._cluster = fleet, proxy, cluster
        self._random = random.Random(seed)
        self._spared_until_s: dict[str, float] = {}
        self._timers: list[threading.Timer] = []
        self._mender = ThreadPoolExecutor(1)
        self._broker_mended: Future[None] | None = None

    def inject(self, kind: str) -> None:
        """Returns once it has landed."""
        draw = self._random.choice
        brief_s = self._random.uniform(0.05, 0.6)
        action: Callable[[str], bool] = {
            "connections cut": self._proxy.cut,
            "cut inside a transaction": lambda name: self._ambush(
                name, draw([PRODUCE, COMMIT_OFFSETS]), draw(["never", "at once"])
            ),
            "commit lost": lambda name: self._ambush(name, END_TRANSACTION, "never"),
            "commit delivered late": lambda name: self._ambush(name, END_TRANSACTION, "late"),
            "answer to a commit lost": lambda name: self._ambush(name, END_TRANSACTION, "at once"),
            "SIGSTOP, briefly": lambda name: self._pause(name, brief_s),
            "SIGSTOP, until replaced": lambda name: self._pause(name, SESSION_TIMEOUT_S + 1.5),
            "SIGKILL": self._kill,
            "learner joins or leaves": self._resize,
            "broker paused": lambda _: self._hit_broker(_pause_broker),
            "broker killed": lambda _: self._hit_broker(_kill_broker),
        }[kind]
        while not action(self.working_process()):
            pass

    def close(self) -> None:
        """Mend what is still broken."""
        for timer in self._timers:
            timer.join()
        self._mender.shutdown()

    def working_process(self) -> str:
        deadline = time.monotonic() + _STALL_S
        while (now := time.monotonic()) < deadline:
            if failures := self._fleet.failures():
                raise Stalled(failures[0])
            working = [
                name
                for name in self._fleet.running
                if self._proxy.committed_s.get(name, 0)
                > max(self._spared_until_s.get(name, 0), now - 0.5)
            ]
            if working:
                name = self._random.choice(working)
                self._spared_until_s[name] = now
                return name
            time.sleep(0.02)
        raise Stalled(f"no learner has committed for {_STALL_S} s")

    def _ambush(self, name: str, request: int, delivery: Delivery) -> bool:
        has_landed = self._proxy.cut_at(name, request, delivery, _AMBUSH_S)
        self._spared_until_s[name] = time.monotonic()
        return has_landed

    def _pause(self, name: str, seconds: float) -> bool:
        self._fleet.signal(name, signal.SIGSTOP)
        self._spared_until_s[name] = time.monotonic() + seconds
        self._timers.append(threading.Timer(seconds, self._fleet.signal, (name, signal.SIGCONT)))
        self._timers[-1].start()
        return True

    def _kill(self, name: str) -> bool:
        self._fleet.kill(name)
        self._fleet.start()
        return True

    def _resize(self, name: str) -> bool:
        if len(self._fleet.running) > LEARNERS:
            self._fleet.ask_to_leave(name)
        else:
            self._fleet.start()
        return True

    def _hit_broker(self, hit_and_mend: Callable[[LocalBroker], None]) -> bool:
        if self._broker_mended:
            self._broker_mended.result()  # the cluster bears the loss of one
        broker = self._random.choice(self._cluster.brokers)
        self._broker_mended = self._mender.submit(hit_and_mend, broker)
        return True


def _kill_broker(broker: LocalBroker) -> None:
    broker.kill()
    broker.start()


def _pause_broker(broker: LocalBroker) -> None:
    os.kill(broker.pid, signal.SIGSTOP)
    time.sleep(_BROKER_PAUSE_S)
    os.kill(broker.pid, signal.SIGCONT)
