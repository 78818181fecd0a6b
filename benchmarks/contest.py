"""Runs contenders in turn, each in a warm process of its own."""

import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

Measured = tuple[str, str, list[float], list[float]]  # case, peer, our rates, theirs


class Contest(ExitStack):
    def __init__(self, repeats: int) -> None:
        super().__init__()
        self._repeats = repeats
        self._processes: dict[str, ProcessPoolExecutor] = {}

    def rates(self, contenders: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
        """Each one's rows a second. They alternate, so that a slow spell hits them alike."""
        for name in [name for name in contenders if name not in self._processes]:
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._processes[name] = self.enter_context(process)
            process.submit(contenders[name]).result()  # imports, compiles and warms the broker
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self._repeats):
            for name, contender in contenders.items():
                rates[name].append(self._processes[name].submit(contender).result())
        return rates
