"""The whole truth about one input partition. docs/checkpoints.md describes how it is stored."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

import zstandard
from pydantic import Field

from streamsgd.engine.feature_state import FeatureState
from streamsgd.engine.log import EpochEnd
from streamsgd.engine.migration import FORMAT, migrated
from streamsgd.engine.settings import Settings
from streamsgd.engine.tally import Tally
from streamsgd.errors import StreamsgdError
from streamsgd.features.plan import Plan
from streamsgd.join.state import JoinState
from streamsgd.learning.hindsight import Hindsight
from streamsgd.learning.learner import Learner
from streamsgd.learning.scores import Scores
from streamsgd.learning.state import Array, State
from streamsgd.learning.tracker import Tracker
from streamsgd.learning.trials import Trials


class EpochSummary(State):
    epoch: int
    drift: float
    cost: float  # a row's mean
    shortfall: float = 0.0  # the mean cost that is evidently still to be gained
    whole: bool = True  # whether it had the very rows that the replay sent


class Consensus(State):
    """What the partitions of a replay agree on at an epoch's end."""

    end: EpochEnd
    learner: Learner
    epochs: list[EpochSummary]  # the latest of this dataset
    sums: Array  # the epoch's scores
    first_sums: Array  # those of the dataset's first epoch, when every row was new
    target_mean: float
    target_deviation: float


class OpenEpoch(State):
    """A replay's epoch that has begun."""

    live: bool = False
    limits: dict[str, tuple[float, float]] = {}  # a mean and a reach, of columns with absurd values
    messages: int = 0
    end: EpochEnd | None = None  # once set, the partition waits for the others


class Change(State):
    """The message at which the model began to follow a change in the data."""

    offset: int
    time_ms: int  # its timestamp; 0 for a row that never was a message


def time_of(timestamp_ms: int) -> str | None:
    """In ISO 8601. None for a message without a timestamp, or with one that no calendar has."""
    with suppress(OverflowError, ValueError, OSError):
        if timestamp_ms > 0:
            return f"{datetime.fromtimestamp(timestamp_ms // 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"
    return None


class Stream(State):
    """The rows that belong to no replay."""

    messages: int = 0
    epochs: int = 0
    snapshots: list[Learner] = []  # outlines, at the last two epoch ends
    summaries: list[EpochSummary] = []  # the latest few
    settled: bool = False
    changed_ms: int = 0  # the timestamp of the last change
    unsettled_epochs: int = 0  # until so many have ended, drift is measured across that change


class Origin(State):
    """Which topic this is, since a name can be used again."""

    cluster_id: str = ""
    topic_id: str = ""


class Rewind(State):
    """A rollback or a new plan in progress: learn again below one offset, skip below another."""

    learn_until: int
    skip_until: int
    then: list[tuple[int, int]] = []  # more such pairs
    is_for_plan: bool = False
    unreported: list[int] = []  # offsets whose rejection is news, if the new plan rejects them too
    retyped: list[str] = []  # fields that a new choice of terms may reject more messages for

    def at(self, offset: int) -> Rewind | None:
        """What is left of it."""
        if offset < max(self.learn_until, self.skip_until):
            return self
        if not self.then:
            return None
        (learn_until, skip_until), *then = self.then
        rest = {"learn_until": learn_until, "skip_until": skip_until, "then": then}
        return self.model_copy(update=rest).at(offset)


class Position(State):
    """Where the partition stands in its log, and what became of the messages before that."""

    partition: int = 0
    origin: Origin = Field(default_factory=Origin)
    generation: int = 0  # the rollbacks and new plans applied
    next_offset: int = 0
    rows_learned: int = 0
    rows_rejected: int = 0
    rows_skipped: int = 0
    rewind: Rewind | None = None
    first_offset: int = 0  # at which the model began; -1 if that was in another topic
    left_out: list[tuple[int, int]] = []  # from where and up to where rollbacks have skipped

    @property
    def messages(self) -> int:
        return self.rows_learned + self.rows_rejected + self.rows_skipped


class ModelState(State):
    """What has been learned, and how well."""

    learner: Learner | None = None
    tracker: Tracker | None = None  # of a live stream
    hindsight: Hindsight | None = None  # of one whose labels come late
    scores: Scores
    tally: Tally = Field(default_factory=Tally)
    epoch: OpenEpoch | None = None
    consensus: Consensus | None = None
    is_consensus: bool = False  # whether the learner knows nothing that the consensus does not
    stream: Stream = Field(default_factory=Stream)
    changes: int = 0
    latest_changes: list[Change] = []

    @property
    def trials(self) -> Trials | None:
        return self.tracker.trials if self.tracker else None

    @property
    def awaited(self) -> EpochEnd | None:
        """The epoch end at which this partition waits for the others."""
        return self.epoch.end if self.epoch else None


class Checkpoint(State):
    format: int = FORMAT
    settings: Settings
    position: Position
    features: FeatureState
    model: ModelState
    join: JoinState | None = None

    @classmethod
    def new(cls, settings: Settings, plan: Plan | None = None, **position: Any) -> Self:
        return cls(
            settings=settings,
            position=Position(**position),
            features=FeatureState(plan=plan),
            model=ModelState(scores=Scores.empty(settings.window)),
            join=JoinState() if settings.labels else None,
        )

    def keep_decisions(self, later: Checkpoint | None) -> None:
        """Those of a join, when going back from a later state."""
        if self.join and later and later.join:
            self.join.decisions = later.join.decisions.clone()

    def to_bytes(self) -> bytes:
        text = self.__pydantic_serializer__.to_json(self)  # as bytes, which spares two copies
        # A wide model's rivals are mostly the same as the model, and lie far from it.
        how = zstandard.ZstdCompressionParameters.from_level(
            1, source_size=len(text), window_log=27, enable_ldm=True, write_checksum=True
        )
        return zstandard.ZstdCompressor(compression_params=how).compress(text)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        try:
            return cls.model_validate_json(migrated(zstandard.decompress(stored)))
        except zstandard.ZstdError, ValueError, LookupError, TypeError:
            raise CorruptError("it does not unpack to a valid checkpoint") from None


class CorruptError(StreamsgdError):
    """Stored state fails its checks."""
