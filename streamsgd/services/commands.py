"""Decisions for a whole model. They are a log, so every learner sees the same ones."""

import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from streamsgd.encoding.plan import Plan
from streamsgd.engine.settings import Settings
from streamsgd.engine.version import Version
from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.reader import Reader
from streamsgd.kafka.writer import Writer
from streamsgd.services.store import committed_range


class Proposal(BaseModel):
    """The first one in the log is the model's plan."""

    kind: Literal["plan"] = "plan"
    settings: Settings
    plan: Plan


class Rollback(BaseModel):
    kind: Literal["rollback"] = "rollback"
    generation: int  # that it begins; of two with the same, the first counts
    to: Version
    skip_until: tuple[int, ...]  # for each partition; no more than `to` to learn it all again


_COMMAND: TypeAdapter[Proposal | Rollback] = TypeAdapter(
    Annotated[Proposal | Rollback, Field(discriminator="kind")]
)


class Commands:
    def __init__(self, cluster: Cluster, reader: Reader, topic: str) -> None:
        self.proposal: Proposal | None = None
        self.rollback: Rollback | None = None  # the latest
        self._cluster, self._reader, self._topic = cluster, reader, topic
        self._next_offset = 0

    @property
    def generation(self) -> int:
        return self.rollback.generation if self.rollback else 0

    def catch_up(self) -> None:
        start, end = committed_range(self._cluster, self._topic)
        for fetched in self._reader.read(self._topic, 0, max(start, self._next_offset), end):
            for row, offset in enumerate(fetched.messages.offsets.tolist()):
                self._obey(fetched.messages.value(row) or b"", offset)
            self._next_offset = fetched.next_offset

    def _obey(self, value: bytes, offset: int) -> None:
        try:
            command = _COMMAND.validate_json(value)
        except ValidationError:
            raise StreamsgdError(
                f"{self._topic} offset {offset} is no command that this streamsgd knows. Upgrade "
                "streamsgd."
            ) from None
        if isinstance(command, Proposal):
            self.proposal = self.proposal or command
        elif command.generation > self.generation:
            self.rollback = command

    def send(self, writer: Writer, command: Proposal | Rollback) -> None:
        """Append a command, and read up to it."""
        writer.begin()
        # A key of its own, so that compaction keeps it.
        writer.send(self._topic, command.model_dump_json().encode(), key=uuid.uuid4().hex.encode())
        writer.commit()
        self.catch_up()
