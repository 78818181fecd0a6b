"""The part of a checkpoint that says what the fields of a message are taken for."""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate

from pydantic import ConfigDict, Field

from streamsgd.features.columns import Columns
from streamsgd.features.doubts import Doubts
from streamsgd.features.plan import Plan, Role
from streamsgd.formats.messages import Messages
from streamsgd.formats.table import Cell
from streamsgd.formats.targets import Targets
from streamsgd.learning.state import State

_MOST_STRAYS, _MOST_STRAY_BYTES = 256, 1 << 20


class Held(State):
    """Messages that are kept until there is a plan to learn them by."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    values: list[bytes | None] = []
    offsets: list[int] = []
    timestamps_ms: list[int] = []
    reported: list[int] = []  # offsets that are in the rejected topic already
    joined_as: tuple[str, str | None] | None = None  # the target and the key, if labels came apart
    targets: list[tuple[Cell | None, str, int]] = []

    def add(self, messages: Messages) -> None:
        self.values.extend(messages.value(row) for row in range(len(messages)))
        self.offsets.extend(messages.offsets.tolist())
        self.timestamps_ms.extend(messages.timestamps_ms.tolist())
        if targets := messages.targets:
            self.joined_as = targets.name, targets.key
            self.targets += targets.rows()

    def messages(self) -> Messages:
        messages = Messages.of(self.values)
        messages.offsets[:], messages.timestamps_ms[:] = self.offsets, self.timestamps_ms
        return replace(
            messages, targets=self.joined_as and Targets.of(*self.joined_as, self.targets)
        )


class StrayMessages(Held):
    """The latest that were rejected for the sake of a guess."""

    fields: list[str] = []  # of which it was, for each

    def keep(self, messages: Messages, fields: list[str]) -> None:
        self.add(messages[-_MOST_STRAYS:])
        self.fields += fields[-_MOST_STRAYS:]
        sizes = accumulate(len(value or b"") for value in self.values[: -_MOST_STRAYS - 1 : -1])
        gone = len(self.values) - sum(size <= _MOST_STRAY_BYTES for size in sizes)
        for kept in (self.values, self.offsets, self.timestamps_ms, self.fields, self.targets):
            del kept[:gone]


class FeatureState(State):
    plan: Plan | None = None
    late_roles: dict[str, Role] = {}  # of fields that the plan does not name
    classes: list[str] = []  # of a target that has more than two, as they came
    held: Held = Field(default_factory=Held)
    kept: Held = Field(default_factory=Held)  # in place of a topic, for terms to be chosen again
    doubts: Doubts = Field(default_factory=Doubts)
    strays: StrayMessages = Field(default_factory=StrayMessages)
    revision: Plan | None = None  # what the partition asks for, having disproved the model's plan
    unreported: list[int] = []  # offsets that were rejected, and that it expects to learn by that

    @property
    def roles(self) -> dict[str, Role]:
        """Of every field so far. There must be a plan."""
        assert self.plan
        return self.plan.roles | self.late_roles

    def late_categories(self) -> set[str]:
        return set() if self.revision else self.late_roles.keys() & self.doubts.worded()

    def unvetted(self, columns: Columns) -> Collection[str]:
        """The fields that may yet turn out to be ids."""
        if not (columns.categorical or columns.features):
            return self.late_roles
        return {n for n in self.late_roles if not (columns.types(n) or n in columns.features)}
