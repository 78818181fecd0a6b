"""Record batches to messages and back, with no Python object for any one message."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from crc32c import crc32c
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from streamsgd.compiled import Bytes, Flags, Ints
from streamsgd.errors import StreamsgdError
from streamsgd.formats.messages import TOMBSTONE, Keys, Messages
from streamsgd.kafka import record_format as wire
from streamsgd.kafka.codecs import Decompressor

Headers = NDArray[np.void]

MAX_BATCH_BYTES = 1_000_000  # under the default max.message.bytes
NO_LIMIT = 2**63 - 1


class UnreadableBatch(StreamsgdError):
    """A batch that the broker holds cannot be read."""

    def __init__(self, offset: int, fault: str) -> None:
        super().__init__(f"the batch at offset {offset} {fault}")


class DamagedBatch(UnreadableBatch):
    """A batch fails its checksum. Another fetch, or another replica, may have it whole."""


class Records:
    """The committed messages in one partition's part of a fetch response.

    Only those from offset `start` and below `end` are kept. `aborted` has the producer id and
    first offset of each aborted transaction that the broker listed. Decompression stops with the
    batch that reaches `enough_bytes`, and `next_offset` is then that of the rest.
    """

    def __init__(
        self,
        response: bytes | memoryview,
        start: int,
        end: int = NO_LIMIT,
        aborted: Sequence[tuple[int, int]] = (),
        enough_bytes: int = NO_LIMIT,
    ) -> None:
        data = _read_only(np.frombuffer(response, np.uint8))
        headers, bounds = _whole_batches(data, start)
        _verify_checksums(data, headers, bounds)

        wanted = np.flatnonzero(_holds_messages(headers, start, end, aborted))
        spans = np.stack((bounds[wanted] + wire.HEADER_BYTES, bounds[wanted + 1]))
        plain, spans = _decompressed(data, _rows(headers, wanted), spans, enough_bytes)
        taken = spans.shape[1]
        used = wanted[taken] if taken < len(wanted) else len(headers)
        last = headers[used - 1]

        # Compaction leaves a batch's last offset in place even when its last records are gone.
        after_last = int(last["base_offset"]) + int(last["last_offset_delta"]) + 1
        self.next_offset = max(start, min(after_last, end))
        self.leader_epoch = int(last["leader_epoch"])
        self.used_bytes = int(bounds[used])  # of the response
        messages = _messages(plain, _describe(_rows(headers, wanted[:taken]), spans))
        first, stop = np.searchsorted(messages.offsets, (start, self.next_offset))
        self.messages = messages[first:stop]


def _messages(data: Bytes, batches: Ints) -> Messages:
    count = int(batches[2].sum())
    rows, is_control = np.empty((6, count), np.int64), np.empty(count, np.bool_)
    malformed, first_keyed = wire.read_records(data, batches, rows, is_control)
    if malformed >= 0:
        raise UnreadableBatch(batches[3, malformed], "has a malformed record")
    starts, lengths, offsets, timestamps_ms, key_starts, key_lengths = rows
    keys = None
    if first_keyed < count:
        key_starts[:first_keyed], key_lengths[:first_keyed] = 0, TOMBSTONE
        keys = Keys(data, key_starts, key_lengths)
    return Messages(data, starts, lengths, offsets, timestamps_ms, is_control, keys)


def _read_only(data: Bytes) -> Bytes:
    """Numba would compile every kernel a second time for a writable array."""
    view = data.view()
    view.flags.writeable = False
    return view


def _rows(headers: Headers, rows: Ints) -> Headers:
    # Indexing copies a structured array field by field, many times slower.
    return headers if len(rows) == len(headers) else headers.take(rows)


def _whole_batches(data: Bytes, start: int) -> tuple[Headers, Ints]:
    """The broker cuts its response off at a size, usually in the middle of a batch."""
    bounds = np.empty(len(data) // wire.HEADER_BYTES + 1, np.int64)
    count = wire.find_batches(data, bounds)
    if count == 0:
        if len(data) > wire.MAGIC_AT and data[wire.MAGIC_AT] < wire.MAGIC:
            raise UnreadableBatch(start, "has the format of Kafka 0.10 or older")
        raise DamagedBatch(start, "is cut off")
    headers = sliding_window_view(data, wire.HEADER_BYTES)[bounds[:count]]
    return headers.view(wire.HEADER)[:, 0], bounds[: count + 1]


def _verify_checksums(data: Bytes, headers: Headers, bounds: Ints) -> None:
    spans = map(slice, (bounds[:-1] + wire.CRC_END).tolist(), bounds[1:].tolist(), strict=True)
    checksums = np.fromiter(map(crc32c, map(data.data.__getitem__, spans)), np.uint32)
    _refuse(checksums != headers["crc"], headers, DamagedBatch, "fails its checksum")


def _refuse(faulty: Flags, headers: Headers, error: type[UnreadableBatch], fault: str) -> None:
    if faulty.any():
        raise error(headers["base_offset"][faulty.argmax()], fault)


def _holds_messages(
    headers: Headers, start: int, end: int, aborted: Sequence[tuple[int, int]]
) -> Flags:
    first_offsets = headers["base_offset"].astype(np.int64)
    last_offsets = first_offsets + headers["last_offset_delta"]
    is_marker = headers["attributes"] & wire.MARKER != 0
    holds: Flags = ~is_marker & (headers["count"] != 0)
    holds &= (last_offsets >= start) & (first_offsets < end)

    beginnings_by_producer: dict[int, list[int]] = defaultdict(lambda: [-1])
    for producer_id, first_offset in sorted(aborted):
        beginnings_by_producer[producer_id].append(first_offset)
    for producer_id, beginnings in beginnings_by_producer.items():
        is_own = headers["producer_id"] == producer_id
        own = np.flatnonzero(is_own & (headers["attributes"] & wire.TRANSACTIONAL != 0))
        # A batch is aborted if an aborted transaction began after its producer's latest marker.
        marked = np.maximum.accumulate(np.where(is_marker[own], first_offsets[own], -1))
        latest = np.searchsorted(beginnings, last_offsets[own], side="right") - 1
        holds[own] &= np.take(beginnings, latest) <= marked
    return holds


def _decompressed(
    data: Bytes, headers: Headers, spans: Ints, enough_bytes: int
) -> tuple[Bytes, Ints]:
    """The batches' records in one buffer, and their spans there. Late batches may be left out."""
    codecs = headers["attributes"] & wire.CODEC
    if not codecs.any():
        return data, spans
    decompressor, view, out, bounds = Decompressor(), data.data, bytearray(), [0]
    try:
        for codec, start, end in zip(codecs.tolist(), *spans.tolist(), strict=True):
            if codec:
                decompressor.append(codec, view[start:end], out)
            else:
                out += view[start:end]
            bounds.append(len(out))
            if len(out) >= enough_bytes:
                break
    except ValueError as fault:
        raise UnreadableBatch(headers["base_offset"][len(bounds) - 1], str(fault)) from None
    return _read_only(np.frombuffer(out, np.uint8)), np.array((bounds[:-1], bounds[1:]), np.int64)


def _describe(headers: Headers, spans: Ints) -> Ints:
    """The table of batches that `read_records` takes."""
    counts = headers["count"].astype(np.int64)
    # Counts decide how much is allocated, so they must be possible ones.
    impossible = (counts < 0) | (counts * wire.MIN_RECORD_BYTES > spans[1] - spans[0])
    _refuse(impossible, headers, UnreadableBatch, "has a wrong count of records")
    own_timestamps = headers["attributes"] & wire.LOG_APPEND_TIME == 0
    timestamps = np.where(own_timestamps, headers["base_timestamp"], headers["max_timestamp"])
    return np.array((*spans, counts, headers["base_offset"], timestamps, own_timestamps), np.int64)


@dataclass(frozen=True)
class RecordBatch:
    """Records on their way out, behind room for a header that only the sender can complete."""

    data: Bytes
    count: int

    def seal(self, producer_id: int, producer_epoch: int, base_sequence: int) -> None:
        now_ms = time.time_ns() // 1_000_000
        header = self.data[: wire.HEADER_BYTES].view(wire.HEADER)
        header[0] = (
            *(0, len(self.data) - wire.LENGTH_END, -1, wire.MAGIC, 0, wire.TRANSACTIONAL),
            *(self.count - 1, now_ms, now_ms),
            *(producer_id, producer_epoch, base_sequence, self.count),
        )
        header["crc"] = crc32c(self.data[wire.CRC_END :].data)


def batches_of(messages: Messages) -> Iterator[RecordBatch]:
    """The messages in order, in as few batches as a broker takes."""
    values, keys = _spans(messages), _spans(messages.keys or messages[:0])
    is_control = np.ascontiguousarray(messages.is_control)
    row = 0
    while row < len(messages):
        out = np.empty(MAX_BATCH_BYTES, np.uint8)
        count, size = wire.write_records(values, keys, is_control, row, out)
        if count == 0:
            size = len(messages.key(row) or b"") + len(messages.value(row) or b"")
            raise StreamsgdError(
                f"A message of {size:,} bytes does not fit into a batch of "
                f"{MAX_BATCH_BYTES:,} bytes. Leave out its longest fields."
            )
        # A short batch would hold on to the whole buffer while it waits to be sent.
        yield RecordBatch(out[:size] if size > len(out) // 2 else out[:size].copy(), count)
        row += count


def _spans(of: Messages | Keys) -> wire.Spans:
    return _read_only(of.data), np.ascontiguousarray(of.starts), np.ascontiguousarray(of.lengths)
