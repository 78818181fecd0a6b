"""Work that another core can do while the caller is busy."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Self


class Ahead[Item](Iterator[Item]):
    """The same items, none of which may be None, made on a thread up to `most` before their use."""

    def __init__(self, items: Iterator[Item], most: int = 1) -> None:
        self._items = items
        self._pool = ThreadPoolExecutor(1, "ahead")
        self._coming = deque(self._pool.submit(next, items, None) for _ in range(most))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def __next__(self) -> Item:
        if (item := self._coming[0].result()) is None:
            raise StopIteration
        self._coming.popleft()
        self._coming.append(self._pool.submit(next, self._items, None))
        return item

    def comes_within(self, timeout_s: float) -> bool:
        """Wait for the next item, or for the end, but no longer than this."""
        return timeout_s > 0 and bool(wait([self._coming[0]], timeout_s).done)


def ahead[Item](items: Iterator[Item]) -> Iterator[Item]:
    """For a plain loop. The thread starts with the loop and ends with it."""
    with Ahead(items) as coming:
        yield from coming
