"""Fetches ahead and decodes on other threads, while the session's thread learns."""

from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from streamsgd.engine.log import Entry, Markers, entries_of
from streamsgd.engine.partition import Partition
from streamsgd.formats.decoder import Decoder
from streamsgd.kafka.closing import Closing
from streamsgd.kafka.errors import OffsetGap, Unavailable
from streamsgd.kafka.reader import Fetched, GroupReader
from streamsgd.services.learner.owner import Decoding, Owner

_DECODERS = 2
# With so many fetches being decoded, or so many bytes, no more are asked for.
_MOST_AHEAD, _MOST_AHEAD_BYTES = 3, 48 * 2**20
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
        if next_up := [owner.decoding[0].entries for owner in owners if owner.decoding]:
            wait(next_up, _LOOK_FOR_FETCH_S if self._has_room() else None, FIRST_COMPLETED)
        for owner in owners:
            if owner.decoding and owner.decoding[0].entries.done():
                owner.partition.unread.extend(owner.decoding.popleft().entries.result())

    def _has_room(self) -> bool:
        sizes = [ahead.size_bytes for owner in self._owners.values() for ahead in owner.decoding]
        return len(sizes) < _MOST_AHEAD and sum(sizes) < _MOST_AHEAD_BYTES

    def _fetch(self, timeout_s: float) -> None:
        for number, owner in self._owners.items():
            if owner.is_full:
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
                entries = self._decoders.submit(self._decode, fetched, receiver.partition)
                receiver.decoding.append(Decoding(entries, len(fetched.messages.data)))

    def _decode(self, fetched: Fetched, partition: Partition) -> list[Entry]:
        entries = map(partition.encoded_ahead, entries_of(fetched.messages, self._decoder))
        return [*entries, Markers(fetched.next_offset)]
