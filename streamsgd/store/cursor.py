"""How far a job has come, committed with the messages that it has written on the way."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel

from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.reader import Reader
from streamsgd.kafka.writer import Writer
from streamsgd.store.barrier import committed_range

_LOOK_BACK = 16  # offsets, among which the last position usually is


class CursorPosition(BaseModel):
    sender: str = ""  # the process that wrote it
    topic_id: str  # of the topic whose rows it counts


class Cursor[Kind: CursorPosition]:
    """A restart resumes, and of two processes the later one takes over.

    The topic's name is the transactional id too. One cursor lasts through all outages.
    """

    def __init__(self, connection: Connection, topic: str, kind: type[Kind], lost: str) -> None:
        """`lost` is what to say when another process has taken over."""
        self.topic, self.lost = topic, StreamsgdError(lost)
        self.committed: Kind | None = None  # what this process last committed
        self._connection, self._kind, self._sender = connection, kind, uuid.uuid4().hex

    @contextmanager
    def claimed(self, cluster: Cluster) -> Iterator[Kind | None]:
        """Fence all earlier writers, and give the position that is then certain to be the last."""
        # After an error, give way to a successor, or the two would fence each other for ever.
        if self.committed and (last := self._last(cluster)) and last.sender != self._sender:
            raise self.lost
        with Writer(self._connection, self.topic) as self._writer:
            yield self._last(cluster, self._writer)

    @contextmanager
    def transaction(self, position: Kind) -> Iterator[Writer]:
        """Commits what the block writes, with the position as the block leaves it."""
        self._writer.begin()
        yield self._writer
        position.sender = self._sender
        self._writer.send(self.topic, position.model_dump_json().encode(), key=b"position")
        self._writer.commit()
        self.committed = position.model_copy(deep=True)

    def commit(self, position: Kind) -> None:
        with self.transaction(position):
            pass

    def _last(self, cluster: Cluster, writer: Writer | None = None) -> Kind | None:
        start, end = committed_range(cluster, self.topic, writer)
        with Reader(self._connection) as reader:
            for first in (max(start, end - _LOOK_BACK), start):
                parts = (fetched.messages for fetched in reader.read(self.topic, 0, first, end))
                if values := [messages.value(-1) for messages in parts if len(messages)]:
                    return self._kind.model_validate_json(values[-1]) if values[-1] else None
        return None
