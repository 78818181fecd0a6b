"""What the adapter's clients have in common."""

from abc import ABC, abstractmethod
from typing import Self


class Closing(ABC):
    """A context manager that closes at its end. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...
