"""Fetches ahead and decodes on other threads, while the session's thread learns."""

from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from streamsgd.engine.log import Entry, Markers, entries_of
from streamsgd.formats.decoder import Decoder
from streamsgd.kafka.closing import Closing
from streamsgd.kafka.errors import OffsetGap, Unavailable
from streamsgd.kafka.reader import Fetched, GroupReader
from streamsgd.services.learner.owner import Owner

_DECODERS = 2
_MOST_AHEAD = 3  # fetches that are being decoded, beyond which no more are asked for
_LOOK_FOR_FETCH_S = 0.002


class Intake(Closing):
    def __init__(self, group: GroupReader, decoder: Decoder, owners: Mapping[int, Owner]) -> None:
        self._group, self._decoder, self._owners = group, decoder, owners
        self._decoders = ThreadPoolExecutor(_DECODERS, "decode")

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)

    def deliver(self, patience_s: float) -> None:
        """Hand each partition, in order, what is decoded. Waits so long if nothing is under way."""
        owners = self._owners.values()
        if self._has_room():
            self._fetch(0 if any(owner.decoding for owner in owners) else patience_s)
        if next_up := [owner.decoding[0] for owner in owners if owner.decoding]:
            wait(next_up, _LOOK_FOR_FETCH_S if self._has_room() else None, FIRST_COMPLETED)
        for owner in owners:
            if owner.decoding and owner.decoding[0].done():
                owner.partition.unread.extend(owner.decoding.popleft().result())

    def _has_room(self) -> bool:
        return sum(len(owner.decoding) for owner in self._owners.values()) < _MOST_AHEAD

    def _fetch(self, timeout_s: float) -> None:
        for number, owner in self._owners.items():
            # What a waiting partition can't learn yet is left in Kafka, and not in memory.
            if owner.partition.is_blocked and owner.partition.unread:
                self._group.pause(number)
            else:
                self._group.resume(number)
        try:
            news = self._group.poll(timeout_s)
        except OffsetGap as gap:
            raise Unavailable(str(gap)) from None  # the next session names the gap, or bridges it
        for fetched in news:
            if receiver := self._owners.get(fetched.partition):
                receiver.end_offset = fetched.end_offset
                receiver.decoding.append(self._decoders.submit(self._decode, fetched))

    def _decode(self, fetched: Fetched) -> list[Entry]:
        return [*entries_of(fetched.messages, self._decoder), Markers(fetched.next_offset)]
