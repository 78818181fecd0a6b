"""Draining our own readers, for tests of the adapter."""

from collections.abc import Iterable

from streamsgd.kafka.reader import Fetched, GroupReader, Reader
from tests.support.clients import eventually


def values_of(parts: Iterable[Fetched]) -> list[bytes | None]:
    return [part.messages.value(row) for part in parts for row in range(len(part.messages))]


def poll_until(reader: Reader | GroupReader, count: int) -> list[Fetched]:
    """Poll until at least so many messages have come."""
    parts: list[Fetched] = []

    def enough() -> bool:
        parts.extend(reader.poll(0.2))
        return sum(len(part.messages) for part in parts) >= count

    eventually(enough)
    return parts


def await_shares(readers: list[GroupReader], partitions: int) -> list[dict[int, int]]:
    """The readers' assignments, once they cover the partitions evenly."""

    def settled() -> list[dict[int, int]] | None:
        for reader in readers:
            reader.poll(0.01)
        shares = [reader.assignment() for reader in readers]
        is_whole = sorted(p for share in shares for p in share) == list(range(partitions))
        return shares if is_whole and min(map(len, shares)) == partitions // len(shares) else None

    return eventually(settled)


def numbered(count: int, first: int = 0) -> list[bytes]:
    return [b"%d" % i for i in range(first, first + count)]
