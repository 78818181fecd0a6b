"""The part of a checkpoint that says what the fields of a message are taken for."""

from pydantic import ConfigDict, Field

from streamsgd.features.plan import Plan, Role
from streamsgd.formats.messages import Messages
from streamsgd.learning.state import State


class Held(State):
    """The first messages, kept until there is a plan to learn them by."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    values: list[bytes | None] = []
    offsets: list[int] = []
    timestamps_ms: list[int] = []
    reported: list[int] = []  # offsets that are in the rejected topic already

    def add(self, messages: Messages) -> None:
        self.values.extend(messages.value(row) for row in range(len(messages)))
        self.offsets.extend(messages.offsets.tolist())
        self.timestamps_ms.extend(messages.timestamps_ms.tolist())

    def messages(self) -> Messages:
        messages = Messages.of(self.values)
        messages.offsets[:], messages.timestamps_ms[:] = self.offsets, self.timestamps_ms
        return messages


class FeatureState(State):
    plan: Plan | None = None
    late_roles: dict[str, Role] = {}  # of fields that the plan does not name
    held: Held = Field(default_factory=Held)

    @property
    def roles(self) -> dict[str, Role]:
        """Of every field so far. There must be a plan."""
        assert self.plan
        return self.plan.roles | self.late_roles
