"""The names of all that a model owns in Kafka, and the settings of its topics."""

from dataclasses import dataclass, field

from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster, TopicSpec
from streamsgd.kafka.connection import Connection

_DAY_MS = 24 * 3600 * 1000
# `compact` alone: with `delete` as well, an idle model would expire.
_COMPACT = {"cleanup.policy": "compact"}
# The active segment is never compacted, so it has to roll.
_ROLLING = {"segment.bytes": str(64 << 20), "segment.ms": str(_DAY_MS // 24)}
_KEPT_A_MONTH = {"retention.ms": str(30 * _DAY_MS), "retention.bytes": str(2 << 30)}


def compacted(topic: str) -> TopicSpec:
    """A topic whose few keys are written again and again."""
    return TopicSpec(topic, configs=_COMPACT, optional_configs=_ROLLING)


@dataclass(frozen=True)
class Topics:
    """One model's place on a cluster. Its own topics have one partition each."""

    connection: Connection
    input: str
    name: str | None = None
    schema_registry: str | None = field(default=None, repr=False)  # its URL may hold a password

    @property
    def prefix(self) -> str:
        """Also the learners' group."""
        return self.name or f"{self.input}.streamsgd"

    @property
    def state(self) -> str:
        return f"{self.prefix}.state"

    @property
    def progress(self) -> str:
        return f"{self.prefix}.progress"

    @property
    def history(self) -> str:
        return f"{self.prefix}.history"

    @property
    def rejected(self) -> str:
        return f"{self.prefix}.rejected"

    @property
    def commands(self) -> str:
        return f"{self.prefix}.commands"

    @property
    def replay(self) -> str:
        """The topic that holds a replay's position, and its transactional id."""
        return f"{self.prefix}.replay"

    def transactional_id(self, owner: int | str) -> str:
        return f"{self.prefix}.{owner}"

    def learner_specs(self) -> list[TopicSpec]:
        return [
            compacted(self.state),
            TopicSpec(self.commands, configs=_COMPACT),
            TopicSpec(self.history, optional_configs=_KEPT_A_MONTH),
            TopicSpec(self.progress),
            TopicSpec(self.rejected),
        ]

    def create(self, cluster: Cluster) -> None:
        cluster.ensure(self.learner_specs())
        for topic in (self.state, self.commands):
            if (policy := cluster.setting(topic, "cleanup.policy")) not in (None, "compact"):
                raise StreamsgdError(
                    f"Topic {topic} has cleanup.policy={policy}, which would delete an idle "
                    "model. Set it to compact."
                )
