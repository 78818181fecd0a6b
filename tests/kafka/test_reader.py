import gc
import threading

import pytest

from streamsgd.formats.messages import CONTROL_HEADER
from streamsgd.kafka.cluster import Cluster, TopicSpec
from streamsgd.kafka.errors import OffsetGap, Unavailable
from streamsgd.kafka.internals import consumer
from streamsgd.kafka.reader import GroupReader, Reader
from tests.support.clients import consume, create_topic, delete_records, eventually, produce
from tests.support.reading import await_shares, numbered, poll_until, values_of


@pytest.fixture
def reader(connection):
    with Reader(connection) as reader:
        yield reader


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_every_codec_is_read_from_producer_and_broker(bootstrap_servers, reader, topic, codec):
    sent = [b'{"x": %d, "padding": "%s"}' % (i, b"p" * 50) for i in range(3000)]
    produce(bootstrap_servers, topic, sent, compression=codec)
    # The broker compresses with Java's libraries, which frame the data in their own way.
    by_java = {"compression.type": codec.replace("none", "uncompressed")}
    create_topic(bootstrap_servers, f"{topic}.java", configs=by_java)
    produce(bootstrap_servers, f"{topic}.java", sent)
    for name in (topic, f"{topic}.java"):
        assert values_of(reader.read(name, 0, 0, len(sent))) == sent


@pytest.fixture
def small_fetches(monkeypatch):
    monkeypatch.setattr(consumer, "_PARTITION_BYTES", 250_000)
    monkeypatch.setattr(consumer, "_FETCH_BYTES", 500_000)


def produce_large(servers, topic, count, partitions, codec):
    """In batches of 100 kB after decompression."""
    sent = [b"%06d" % i + bytes(50_000) for i in range(count)]
    batching = {"batch.num.messages": 2}
    produce(servers, topic, sent, partitions, compression=codec, properties=batching)
    assert len(consume(servers, topic)) == count
    return sent


def bytes_in(parts):
    return sum(len(part.messages.data) for part in parts)


@pytest.mark.parametrize("partitions", [1, 12])
@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_a_poll_is_bounded_in_bytes_after_decompression(
    bootstrap_servers, reader, topic, small_fetches, codec, partitions
):
    sent = produce_large(bootstrap_servers, topic, 240, partitions, codec)
    reader.assign(topic, dict.fromkeys(range(partitions), 0))
    received = []
    while len(received) < len(sent):
        parts = eventually(lambda: reader.poll(1))
        assert bytes_in(parts) < 750_000 + 101_000
        received += values_of(parts)
    assert sorted(received) == sent
    ranged = list(reader.read(topic, 0, 0, 240 // partitions))
    assert values_of(ranged) == sent[::partitions]
    assert max(bytes_in([part]) for part in ranged) < 375_000 + 101_000


def test_partitions_that_wait_one_after_another_share_one_bound(connection, topic, small_fetches):
    produce_large(connection.bootstrap_servers, topic, 480, 24, "zstd")
    with GroupReader(connection, topic, topic) as reader:
        await_shares([reader], 24)
        for partition in range(24):
            reader.seek(partition, 0)
        held = []
        while len(held) < 24:
            for part in eventually(lambda: reader.poll(1)):
                reader.pause(part.partition)
                held.append(part)
    assert bytes_in(held) < 750_000 + 24 * 101_000  # a poll, and then a batch from each


def test_keys_tombstones_and_the_control_header_arrive(bootstrap_servers, reader, topic):
    produce(bootstrap_servers, topic, [b"a", None, b""], keys=[b"k", b"", None])
    produce(bootstrap_servers, topic, [b"c"], headers={"trace": b"1", CONTROL_HEADER: b""})
    [part] = reader.read(topic, 0, 0, 4)
    assert values_of([part]) == [b"a", None, b"", b"c"]
    assert [part.messages.key(row) for row in range(4)] == [b"k", b"", None, None]
    assert part.messages.is_control.tolist() == [False, False, False, True]


def test_aborted_and_open_transactions_are_not_read(bootstrap_servers, reader, topic):
    for value, outcome in [(b"a", "commit"), (b"no", "abort"), (b"b", "commit"), (b"no", "open")]:
        produce(bootstrap_servers, topic, [value], transaction=outcome)
    parts = list(reader.read(topic, 0, 0, 6))
    assert values_of(parts) == [b"a", b"b"]
    assert (parts[-1].next_offset, parts[-1].end_offset) == (6, 6)
    with pytest.raises(Unavailable, match="may still be open"):
        list(reader.read(topic, 0, 6, 7, timeout_s=0.2))


def test_passing_only_markers_is_reported_too(bootstrap_servers, reader, topic):
    produce(bootstrap_servers, topic, numbered(2), transaction="abort")
    reader.assign(topic, {0: 0})
    [part] = eventually(lambda: reader.poll(1))
    assert (len(part.messages), part.next_offset) == (0, 3)


def test_assigning_adds_topics_and_moves_positions(bootstrap_servers, reader, topic):
    produce(bootstrap_servers, topic, numbered(4))
    produce(bootstrap_servers, f"{topic}.other", [b"x"])
    reader.assign(topic, {0: 1})
    assert values_of(poll_until(reader, 3)) == numbered(3, first=1)
    reader.assign(f"{topic}.other", {0: 0})
    reader.assign(topic, {0: 3})
    assert sorted(values_of(poll_until(reader, 2))) == [b"3", b"x"]
    assert reader.poll(0.05) == []


def test_ranges_are_exact_even_when_interleaved(bootstrap_servers, reader, topic):
    sent = [b"%06d" % i * 10_000 for i in range(400)]  # several fetches
    produce(bootstrap_servers, topic, sent)
    received = []
    for part in reader.read(topic, 0, 3, 390):
        received += values_of([part])
        assert values_of(reader.read(topic, 0, 7, 9)) == sent[7:9]
    assert received == sent[3:390]
    assert list(reader.read(topic, 0, 5, 5)) == []


def test_messages_that_are_kept_survive_the_reuse_of_buffers(bootstrap_servers, reader, topic):
    sent = [b"%06d" % i * 20_000 for i in range(800)]
    produce(bootstrap_servers, topic, sent)
    firsts = [part.messages[:1] for part in reader.read(topic, 0, 0, len(sent))]
    assert len(firsts) > 4
    assert [kept.value(0) for kept in firsts] == [sent[kept.offsets[0]] for kept in firsts]


def test_a_response_is_freed_without_the_garbage_collector(bootstrap_servers, reader, topic):
    produce(bootstrap_servers, topic, [b"x" * 500_000] * 250)
    gc.disable()
    try:
        addresses = [part.messages.data.ctypes.data for part in reader.read(topic, 0, 0, 250)]
        assert len(set(addresses)) < len(addresses)
    finally:
        gc.enable()


@pytest.mark.parametrize("offset", [1, 99])
def test_an_offset_outside_the_log_is_a_gap(bootstrap_servers, reader, topic, offset):
    produce(bootstrap_servers, topic, numbered(10), partitions=2)
    delete_records(bootstrap_servers, topic, below=3, partition=1)
    reader.assign(topic, {0: 0, 1: offset})
    with pytest.raises(OffsetGap) as gap:
        poll_until(reader, 10)
    assert (gap.value.topic, gap.value.partition, gap.value.offset) == (topic, 1, offset)
    reader.assign(topic, {1: 3})
    assert len(values_of(poll_until(reader, 7))) == 7  # nothing of partition 0 was lost


def test_reading_does_not_create_a_topic_and_begins_once_it_exists(connection, reader, topic):
    reader.assign(topic, {0: 0})
    assert reader.poll(0.3) == []
    with Cluster(connection) as cluster:
        assert cluster.describe(topic) is None
    produce(connection.bootstrap_servers, topic, [b"a"])
    assert values_of(poll_until(reader, 1)) == [b"a"]


def test_a_topic_that_is_created_again_is_not_read_on_silently(connection, reader, topic):
    produce(connection.bootstrap_servers, topic, numbered(2))
    reader.assign(topic, {0: 0})
    poll_until(reader, 2)
    with Cluster(connection) as cluster:
        cluster.delete([topic])
        eventually(lambda: cluster.describe(topic) is None)
        cluster.ensure([TopicSpec(topic)])
    produce(connection.bootstrap_servers, topic, numbered(5))
    with pytest.raises(Unavailable, match="created again"):
        poll_until(reader, 1)


def test_closing_leaves_no_thread_behind(connection, topic):
    produce(connection.bootstrap_servers, topic, [b"a"])
    before = set(threading.enumerate())
    with Reader(connection) as reader:
        reader.assign(topic, {0: 0})
        poll_until(reader, 1)
        list(reader.read(topic, 0, 0, 1))
    assert set(threading.enumerate()) <= before
