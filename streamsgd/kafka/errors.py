"""What can go wrong with Kafka, sorted by what the caller should do about it."""

from typing import Self

from streamsgd.errors import StreamsgdError, quoted


class Unavailable(StreamsgdError):
    """An outage, a timeout or an unknown outcome: close everything, back off and reload."""


class Fenced(Unavailable):
    """A newer writer has the transactional id, or the transaction ran out of time."""


class Denied(StreamsgdError):
    """Authentication, TLS or an ACL stands in the way. Trying again will not help."""

    @classmethod
    def for_acl(cls, operation: str, resource: str, *names: str) -> Self:
        listed = ", ".join(quoted(name, limit=300) for name in names)
        return cls(f"Kafka denied access. Ask for the ACL: {operation} on {resource} {listed}.")


class OffsetGap(StreamsgdError):
    """The log does not go on from this offset: it was deleted, truncated or never written."""

    def __init__(self, topic: str, partition: int, offset: int) -> None:
        super().__init__(topic, partition, offset)
        self.topic, self.partition, self.offset = topic, partition, offset

    def __str__(self) -> str:
        return (
            f"{self.topic}[{self.partition}] does not go on from offset {self.offset}: "
            "its messages were deleted, or the log was truncated."
        )
