import tempfile

import numpy as np
import polars as pl
import pytest

from streamsgd.errors import StreamsgdError
from streamsgd_producer import spool
from streamsgd_producer.spool import Spool

TABLE = pl.DataFrame({"n": range(3000), "word": ["a", None, "bc"] * 1000})


@pytest.mark.parametrize("memory_bytes", [0, 20_000, 10**9])
@pytest.mark.parametrize(("chunk_rows", "frame_bytes"), [(3000, 10**6), (170, 2000)])
def test_only_content_and_seed_decide_order_and_hash(
    monkeypatch, memory_bytes, chunk_rows, frame_bytes
):
    monkeypatch.setattr(spool, "BUCKET_BYTES", 1000)
    monkeypatch.setattr(spool, "_MAX_BUCKETS", 4)
    with Spool([TABLE]) as whole:
        content_hash = whole.content_hash
        orders = {epoch: pl.concat(whole.shuffled([1, epoch])) for epoch in (0, 1)}
    assert not orders[0].equals(orders[1])
    monkeypatch.setattr(spool, "FRAME_BYTES", frame_bytes)
    monkeypatch.setattr(spool, "_JOINED_BYTES", frame_bytes // 2)
    with Spool(TABLE.iter_slices(chunk_rows), memory_bytes) as rows:
        assert (rows.rows, rows.content_hash) == (3000, content_hash)
        for epoch in (0, 0, 1):
            assert pl.concat(rows.shuffled([1, epoch])).equals(orders[epoch])
        assert pl.concat(rows.in_order()).equals(TABLE)


def test_rows_beyond_memory_are_shuffled_as_a_whole(monkeypatch):
    monkeypatch.setattr(spool, "BUCKET_BYTES", 4000)
    with Spool(TABLE.iter_slices(100), memory_bytes=0) as rows:
        shuffled = pl.concat(rows.shuffled([0]))
    assert shuffled.sort("n").equals(TABLE)
    tenths = np.histogram2d(shuffled["n"], range(3000), bins=10)[0]  # where from, and where to
    assert ((tenths - 30) ** 2 / 30).sum() < 125  # chi-squared with 81 degrees of freedom
    assert 0.45 < (shuffled["n"].diff() > 0).mean() < 0.55


def test_any_change_of_content_changes_the_hash():
    columns = [[0, 1], [1, 0], [None, 1], ["a", "b"], ["ab", ""], ["ab", None], [0.5, 1.0]]
    frames = [pl.DataFrame({name: column}) for column in columns for name in "xy"]
    assert len({Spool([frame]).content_hash for frame in frames}) == len(frames)


def test_chunks_come_back_under_one_schema_that_loses_nothing():
    first = pl.DataFrame({"a": [1], "b": [2.0], "id": [2**53 + 1]})
    second = pl.DataFrame({"late": [7], "a": [1.5], "b": ["x"], "id": [0.5]})
    with Spool([first, second]) as rows:
        assert pl.concat(rows.in_order()).rows() == [
            (1.0, "2", "9007199254740993", None),
            (1.5, "x", "0.5", 7),
        ]


def test_an_unusable_disk_is_named_with_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(StreamsgdError, match=r"absent.*TMPDIR"):
        Spool([TABLE], memory_bytes=0)
