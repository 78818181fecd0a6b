"""Reading a model from its topics: once, or as it changes."""

import time
from collections import deque

from streamsgd.engine.progress import Curves, Progress, Rejection
from streamsgd.errors import StreamsgdError
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.registry.client import Registry
from streamsgd.kafka.closing import Closing
from streamsgd.kafka.errors import OffsetGap, Unavailable
from streamsgd.kafka.reader import Fetched
from streamsgd.model.published import Published
from streamsgd.store.barrier import readable_range
from streamsgd.store.model_store import ModelStore
from streamsgd.store.topics import Topics

_RECENT_REJECTIONS = 20
_RECENT_PROGRESS = 20_000  # records
_LOOK_FOR_TOPICS_S = 0.25


def no_model(topics: Topics) -> StreamsgdError:
    return StreamsgdError(
        f"There is no model in {topics.state} yet. Check --topic and --name, or start one with "
        f"`streamsgd learn --topic {topics.input} --target COLUMN`."
    )


def decoder_for(topics: Topics) -> Decoder:
    properties = topics.connection.registry_properties
    return Decoder(Registry.from_properties(topics.schema_registry, properties))


def latest_model(topics: Topics) -> Published:
    with Follower(topics) as follower:
        follower.catch_up()
        if model := follower.model(even_rolling_back=True):
            return model
    raise no_model(topics)


def curves_of(topics: Topics) -> Curves:
    with Follower(topics, details=True) as follower:
        follower.catch_up()
        return follower.curves


def is_in_step(model: Published) -> bool:
    """Whether every partition's checkpoint has come as far as the last replayed epoch's end.

    They are committed one by one, and the first to bring the outcome has only its own counts.
    """
    if model.consensus is None:
        return True
    end = model.consensus.end
    parts = (checkpoint.model for checkpoint in model.checkpoints)
    ends = ((part.awaited, part.consensus and part.consensus.end) for part in parts)
    return sum(any(e and e.epoch == end.epoch for e in own) for own in ends) >= end.partitions


class Follower(Closing):
    """Follows a model, which need not exist yet. After an Unavailable error, make a new one."""

    def __init__(self, topics: Topics, details: bool = False, epsilon: float | None = None) -> None:
        """With `details`, it follows the cost curve and the rejected messages too."""
        self.curves = Curves()
        self.rejections: deque[Rejection] = deque(maxlen=_RECENT_REJECTIONS)
        self._topics, self._details, self._epsilon = topics, details, epsilon
        self._decoder = decoder_for(topics)
        self._store = ModelStore(topics)
        self.cluster = self._store.cluster
        self._reader, self._latest = self._store.reader, self._store.latest
        self._offsets: dict[str, int] = {}
        self._is_following = False
        self._model: Published | None = None

    def close(self) -> None:
        self._store.close()

    @property
    def generation(self) -> int:
        return min((stored.head.generation for stored in self._latest.stored.values()), default=0)

    @property
    def written_ms(self) -> int | None:
        """When a learner last wrote a checkpoint."""
        return max((s.head.written_ms for s in self._latest.stored.values()), default=None)

    def catch_up(self) -> bool:
        """Read all that is committed now. Tells whether the model's topics exist."""
        topics = self._topics
        recent = {topics.progress: _RECENT_PROGRESS, topics.rejected: 2 * _RECENT_REJECTIONS}
        recent = recent if self._details else {}
        if not all(
            self.cluster.describe(topic) for topic in (topics.state, topics.commands, *recent)
        ):
            return False
        self._store.read_all()
        for topic, records in recent.items():
            start, end = readable_range(self.cluster, topic)
            start = self._offsets[topic] = max(start, self._offsets.get(topic, end - records))
            for fetched in self._reader.read(topic, 0, start, end):
                self._add(fetched)
        self._model, self._is_following = None, False
        return True

    def poll(self, timeout_s: float) -> bool:
        """Wait for news, and tell whether there was any."""
        if not self._is_following:
            if not self.catch_up():
                time.sleep(min(timeout_s, _LOOK_FOR_TOPICS_S))
                return False
            self._reader.assign(self._topics.state, {0: self._latest.next_offset})
            for topic, offset in self._offsets.items():
                self._reader.assign(topic, {0: offset})
            self._is_following = True
            return True
        try:
            news = self._reader.poll(timeout_s)
        except OffsetGap as gap:  # a new follower begins from what is left
            raise Unavailable(str(gap)) from None
        for fetched in news:
            self._add(fetched)
        return any(len(fetched.messages) for fetched in news)

    def _add(self, fetched: Fetched) -> None:
        if fetched.topic == self._topics.state:
            self._latest.add(fetched)
            self._model = None if len(fetched.messages) else self._model
            return
        self._offsets[fetched.topic] = fetched.next_offset
        is_progress = fetched.topic == self._topics.progress
        messages = fetched.messages if is_progress else fetched.messages[-_RECENT_REJECTIONS:]
        for value in filter(None, map(messages.value, range(len(messages)))):
            if is_progress:
                self.curves.add(Progress.model_validate_json(value))
            else:
                self.rejections.append(Rejection.model_validate_json(value))

    def model(self, even_rolling_back: bool = False) -> Published | None:
        """The latest model, unless there is none or it is half way through a rollback."""
        if self._model is None and self._latest.stored:
            self._model = Published(self._latest.checkpoints(), self._decoder, self._epsilon)
        if self._model and self._model.is_rolling_back and not even_rolling_back:
            return None
        return self._model
