import gzip
import os
import struct
import subprocess
import sys
import weakref

import cramjam
import lz4.frame
import numpy as np
import pytest
import zstandard
from crc32c import crc32c
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.legacy_records import LegacyRecordBatchBuilder

from streamsgd.errors import StreamsgdError
from streamsgd.formats.messages import CONTROL_HEADER, Messages
from streamsgd.kafka import codecs
from streamsgd.kafka.record_batches import DamagedBatch, Records, UnreadableBatch, batches_of
from streamsgd.kafka.record_format import HEADER, LOG_APPEND_TIME, MARKER, TRANSACTIONAL


def resealed(batch, body=None, **fields):
    """The batch with another body or other header fields, and a checksum to match."""
    body = batch[HEADER.itemsize :] if body is None else body
    header = np.frombuffer(batch[: HEADER.itemsize], HEADER).copy()
    for name, value in {"length": HEADER.itemsize - 12 + len(body), **fields}.items():
        header[name] = value
    header["crc"] = crc32c(header.tobytes()[21:] + body)
    return header.tobytes() + body


def built(records, base_offset=0, codec=0, producer_id=-1, **fields):
    """A batch from kafka-python's writer. A record is offset delta, time, key, value, headers."""
    is_transactional = producer_id >= 0
    builder = DefaultRecordBatchBuilder(2, codec, is_transactional, producer_id, 0, 0, 2**30)
    for record in records:
        builder.append(*record)
    return resealed(bytes(builder.build()), base_offset=base_offset, **fields)


def batch_of(values, base_offset=0, **options):
    return built([(i, 0, None, v, []) for i, v in enumerate(values)], base_offset, **options)


def marker(offset, producer_id):
    record = (0, 0, b"\0\0\0\0", b"\0" * 6, [])
    return built([record], offset, producer_id=producer_id, attributes=MARKER | TRANSACTIONAL)


def values(records):
    return [records.messages.value(row) for row in range(len(records.messages))]


blobs = st.none() | st.binary(max_size=40) | st.sampled_from([b"x" * 63, b"y" * 64, b"z" * 9000])
header_names = st.sampled_from([CONTROL_HEADER, CONTROL_HEADER[:-1] + "X", "", "trace"])
headers = st.lists(st.tuples(header_names, st.none() | st.binary(max_size=4)), max_size=2)
contents = st.tuples(st.integers(1, 200), st.integers(0, 2**45), blobs, blobs, headers)


@st.composite
def logs(draw):
    """Batches with gaps between their offsets, as compaction leaves them."""
    batches, offset = [], draw(st.sampled_from([0, 2**40]))
    for drawn in draw(st.lists(st.lists(contents, min_size=1, max_size=5), min_size=1, max_size=4)):
        deltas = (np.cumsum([step for step, *_ in drawn]) - 1).tolist()
        records = [(delta, *rest) for delta, (_, *rest) in zip(deltas, drawn, strict=True)]
        batches.append(built(records, offset, codec=draw(st.integers(0, 4))))
        offset += deltas[-1] + 1
    return batches


@given(logs(), st.integers(0, 300), st.integers(0, 70))
def test_the_reader_agrees_with_kafka_python(batches, skipped, cut):
    data = b"".join(batches) + batches[0][: min(cut, len(batches[0]) - 1)]
    everything = [record for batch in MemoryRecords(data) for record in batch]
    start = min(everything[0].offset + skipped, everything[-1].offset)
    expected = [
        (r.offset, r.timestamp, r.key, r.value, CONTROL_HEADER in dict(r.headers))
        for r in everything
        if r.offset >= start
    ]
    records = Records(data, start)
    ours = records.messages
    assert expected == [
        (ours.offsets[i], ours.timestamps_ms[i], ours.key(i), value, ours.is_control[i])
        for i, value in enumerate(values(records))
    ]
    assert records.next_offset == everything[-1].offset + 1
    assert not ours.data.flags.writeable


@given(st.lists(st.tuples(blobs, blobs, st.booleans()), min_size=1, max_size=50), st.booleans())
def test_the_writer_gives_the_bytes_of_kafka_python(rows, has_keys):
    keys = [key for key, _, _ in rows] if has_keys else None
    messages = Messages.of([value for _, value, _ in rows], keys=keys)
    messages.is_control[:] = [control for *_, control in rows]
    [batch] = batches_of(messages)
    batch.seal(producer_id=7, producer_epoch=0, base_sequence=0)
    now_ms = MemoryRecords(batch.data.tobytes()).next_batch().max_timestamp
    control_header = [(CONTROL_HEADER, b"")]
    records = [
        (i, now_ms, key if has_keys else None, value, control_header * control)
        for i, (key, value, control) in enumerate(rows)
    ]
    assert batch.data.tobytes() == built(records, producer_id=7, leader_epoch=-1)


def test_many_messages_are_split_into_batches_that_a_broker_takes():
    sent = [b"%d" % i for i in range(200_000)] + [b"x" * 700_000] * 2
    received = []
    for batch in batches_of(Messages.of(sent)):
        batch.seal(1, 0, 0)
        assert len(batch.data) <= 2**20
        received += values(Records(batch.data.tobytes(), 0))
    assert received == sent


def test_keys_stay_with_their_values_through_selection_and_splitting():
    sent = [(b"%d" % i * 1000, b"%d" % i) for i in range(1000)]
    keys, bodies = zip(*sent, strict=True)
    received = []
    for batch in batches_of(Messages.of(bodies, keys=keys)[1:][np.arange(0, 999, 2)]):
        batch.seal(1, 0, 0)
        messages = Records(batch.data.tobytes(), 0).messages
        received += [(messages.key(row), messages.value(row)) for row in range(len(messages))]
    assert received == sent[1::2]


def test_a_message_too_large_for_any_batch_is_refused():
    with pytest.raises(StreamsgdError, match="2,000,000 bytes"):
        list(batches_of(Messages.of([bytes(2_000_000)])))


def test_only_the_aborted_transactions_of_interleaved_producers_are_dropped():
    log = [
        batch_of([b"aborted, begun earlier"], 10, producer_id=1),
        batch_of([b"a"], 11, producer_id=2),
        batch_of([b"b"], 12),
        marker(13, 1),
        batch_of([b"c"], 14, producer_id=1),
        marker(15, 2),
        marker(16, 1),
        batch_of([b"aborted"], 17, producer_id=2),
        batch_of([b"aborted, with its marker yet to come"], 18, producer_id=1),
        marker(19, 2),
    ]
    records = Records(b"".join(log), 10, aborted=[(1, 18), (2, 17), (1, 4)])
    assert values(records) == [b"a", b"b", b"c"]
    assert records.next_offset == 20


def test_batches_and_markers_that_compaction_emptied_are_passed():
    empty_marker = resealed(marker(5, 1), b"", count=0)
    empty_batch = resealed(batch_of([b"x"] * 3, 6), b"", count=0)
    records = Records(empty_marker + empty_batch, 5)
    assert (values(records), records.next_offset) == ([], 9)


def test_a_range_ends_within_a_batch():
    records = Records(batch_of([b"a", b"b", b"c"]) + batch_of([b"d"], 3), 1, 2)
    assert (values(records), records.next_offset) == ([b"b"], 2)


def test_a_brokers_timestamp_overrules_the_producers():
    records = [(0, 5, None, b"a", []), (1, 9, None, b"b", [])]
    batch = built(records, attributes=LOG_APPEND_TIME, max_timestamp=77)
    assert Records(batch, 0).messages.timestamps_ms.tolist() == [77, 77]


@pytest.mark.parametrize("size", [10, 5000])
def test_a_flipped_bit_is_caught_in_small_and_large_batches(size):
    data = bytearray(batch_of([b"ok"]) + batch_of([bytes(size)], 1))
    data[-3] ^= 1
    with pytest.raises(DamagedBatch, match="offset 1 fails its checksum"):
        Records(bytes(data), 0)


def test_the_format_of_ancient_brokers_is_refused_by_name():
    builder = LegacyRecordBatchBuilder(magic=1, compression_type=0, batch_size=1000)
    builder.append(0, 0, None, b"x" * 100)
    with pytest.raises(UnreadableBatch, match=r"Kafka 0\.10"):
        Records(bytes(builder.build()), 0)


COMPRESSORS = {
    1: gzip.compress,
    2: lambda body: bytes(cramjam.snappy.compress_raw(body)),
    3: lz4.frame.compress,
    4: zstandard.compress,
}


def compressed(batch, codec):
    return resealed(batch, COMPRESSORS[codec](batch[HEADER.itemsize :]), attributes=codec)


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_decompression_stops_at_its_limit(codec, monkeypatch):
    batch = compressed(batch_of([bytes(500_000)]), codec)
    assert values(Records(batch, 0)) == [bytes(500_000)]
    monkeypatch.setattr(codecs, "MAX_DECOMPRESSED_BYTES", 400_000)
    with pytest.raises(UnreadableBatch, match="above the limit"):
        Records(batch, 0)


def test_a_fetch_that_inflates_too_far_leaves_the_rest_for_the_next():
    data = b"".join(compressed(batch_of([bytes(1000)], offset), 4) for offset in range(5))
    records = Records(data, 0, enough_bytes=1500)
    assert (records.messages.offsets.tolist(), records.next_offset) == ([0, 1], 2)


def test_a_decompressor_is_freed_without_the_garbage_collector():
    decompressor = codecs.Decompressor()
    decompressor.append(4, memoryview(zstandard.compress(b"x")), bytearray())
    alive = weakref.ref(decompressor)
    del decompressor
    assert alive() is None


def read_or_refuse(data):
    try:
        records = Records(data, 0, aborted=[(1, 0)])
    except UnreadableBatch:
        return
    for messages in (records.messages, records.messages.keys or records.messages):
        assert (messages.starts >= 0).all() and (messages.lengths >= -1).all()
        assert (messages.starts + messages.lengths <= len(messages.data)).all()


long_varints = st.sampled_from(
    [b"\xff" * 9 + b"\x01", b"\xfe" + b"\xff" * 8 + b"\x01", b"\xff" * 12]
)
edits = st.tuples(st.integers(0, 150), st.integers(0, 3), st.binary(max_size=3) | long_varints)


@settings(max_examples=300)
@given(logs(), st.lists(edits, min_size=1, max_size=3), st.booleans())
def test_fuzzed_batches_are_read_or_refused(batches, changes, in_header):
    batch = batches[0]
    body = bytearray(batch if in_header else batch[HEADER.itemsize :])
    for at, removed, inserted in changes:
        at %= len(body) + 1
        body[at : at + (len(inserted) if in_header else removed)] = inserted
    if in_header:
        read_or_refuse(bytes(body))
    # With a right checksum, so that the damage reaches the loops behind it.
    damaged = resealed(bytes(body)) if in_header else resealed(batch, bytes(body))
    read_or_refuse(damaged + b"".join(batches[1:]))


@settings(max_examples=300)
@given(st.binary(max_size=60), st.integers(-1, 3) | st.just(2**31 - 1), st.integers(0, 7))
def test_fuzzed_bodies_are_read_or_refused(body, count, codec):
    read_or_refuse(body)
    framed = struct.pack("B", 2 * len(body)) + body
    for content in (body, framed):
        read_or_refuse(resealed(batch_of([b""]), content, count=count, attributes=codec))


@pytest.mark.slow
def test_no_loop_leaves_its_arrays_with_bounds_checks_on(tmp_path):
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "fuzzed or writer or split"]
    run = subprocess.run(command, env=checked, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
