"""Decisions for a whole model. They are a log, so every learner sees the same ones."""

import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from streamsgd.engine.checkpoint import Checkpoint, Rewind
from streamsgd.engine.settings import Settings
from streamsgd.engine.version import Version
from streamsgd.errors import StreamsgdError
from streamsgd.features.plan import Plan
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.reader import Reader
from streamsgd.kafka.writer import Writer
from streamsgd.store.barrier import ReadBarrier, readable_range


class Proposal(BaseModel):
    """The first one in the log is the model's first plan."""

    kind: Literal["plan"] = "plan"
    settings: Settings
    plan: Plan


class Revision(BaseModel):
    """A plan in place of one that the data has disproved, or that had less data for its terms."""

    kind: Literal["revision"] = "revision"
    generation: int  # as a rollback's
    plan: Plan


class LateCategories(BaseModel):
    """Fields that the plan does not name, and in which a partition has found words."""

    kind: Literal["categories"] = "categories"
    generation: int  # for which it holds
    fields: list[str]


class Enrolment(BaseModel):
    """Committed with a partition's first checkpoint, so that nobody seeks one that is not there."""

    kind: Literal["partition"] = "partition"
    partition: int


class Rollback(BaseModel):
    kind: Literal["rollback"] = "rollback"
    generation: int  # that it begins; of two with the same, the first counts
    to: Version
    skip_until: tuple[int, ...]  # for each partition; no more than `to` to learn it all again

    def skip_offset(self, partition: int) -> int:
        return self.skip_until[partition] if partition < len(self.skip_until) else 0

    def applied_to(self, base: Checkpoint) -> Checkpoint:
        """A checkpoint from the history in its new generation, with the way on marked out."""
        state = base.clone()
        at = state.position
        at.generation = self.generation
        state.features.revision, state.features.unreported = None, []
        learn_until, skip_until = self.to.offset(at.partition), self.skip_offset(at.partition)
        if at.next_offset < max(learn_until, skip_until):
            at.rewind = Rewind(learn_until=learn_until, skip_until=skip_until)
        if learn_until < skip_until:
            at.left_out.append((learn_until, skip_until))
        return state


Command = Proposal | Revision | LateCategories | Enrolment | Rollback
_COMMAND: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="kind")])


def append(writer: Writer, topic: str, command: Command) -> None:
    key = uuid.uuid4().hex.encode()  # of its own, so that compaction keeps it
    writer.send(topic, command.model_dump_json().encode(), key=key)


class Commands:
    def __init__(self, cluster: Cluster, reader: Reader, topic: str) -> None:
        self.proposal: Proposal | None = None
        self.enrolled: set[int] = set()  # the partitions that have a checkpoint
        self.rollback: Rollback | None = None  # the latest
        self.generation = 0
        self.late_categories: set[str] = set()
        self._plans: dict[int, Plan | None] = {}  # by generation; None for the first plan
        self._rollbacks: dict[int, list[Rollback]] = {0: []}  # by generation, those that led to it
        self._cluster, self._reader, self._topic = cluster, reader, topic
        self._next_offset = 0

    @property
    def plan(self) -> Plan | None:
        return self.plan_of(self.generation)

    def plan_of(self, generation: int) -> Plan | None:
        return self._plans.get(generation) or (self.proposal.plan if self.proposal else None)

    def left_out(self, partition: int) -> list[tuple[int, int]]:
        """From where and up to where rollbacks have skipped, on the way to this generation."""
        rollbacks = self._rollbacks[self.generation]
        return [(back.to.offset(partition), back.skip_offset(partition)) for back in rollbacks]

    def catch_up(self, reached: ReadBarrier | None = None) -> None:
        start, end = readable_range(self._cluster, self._topic, reached)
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
        elif isinstance(command, Enrolment):
            self.enrolled.add(command.partition)
        elif isinstance(command, LateCategories):
            if command.generation == self.generation:
                self.late_categories.update(command.fields)
        elif command.generation > self.generation:
            earlier = self._rollbacks[self.generation]
            self.generation, self.late_categories = command.generation, set()
            if isinstance(command, Revision):
                self._plans[self.generation] = command.plan
                self._rollbacks[self.generation] = earlier
            else:
                self.rollback = command
                self._plans[self.generation] = self._plans.get(command.to.generation)
                earlier = self._rollbacks.get(command.to.generation, [])
                self._rollbacks[self.generation] = [*earlier, command]

    def send(self, writer: Writer, command: Command) -> None:
        """Append a command, and read up to it."""
        writer.begin()
        append(writer, self._topic, command)
        writer.commit()
        barrier = ReadBarrier(self._cluster, self._topic, writer=writer)
        barrier.wait()
        self.catch_up(barrier)
