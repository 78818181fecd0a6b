import tempfile
from contextlib import closing

import polars as pl
import pytest

from streamsgd.engine.log import Epoch
from streamsgd.kafka.record_format import HEADER_BYTES
from streamsgd_producer import parcels, spool
from streamsgd_producer.dataset import Dataset, Schedule
from streamsgd_producer.parcels import Parcels


@pytest.fixture
def dataset(monkeypatch):
    monkeypatch.setattr(spool, "BUCKET_BYTES", 8000)
    with Dataset([pl.DataFrame({"n": range(3000), "word": ["a", None, "bc"] * 1000})]) as rows:
        yield rows


def sent(source: Parcels, number: int, first_row: int = 0) -> list:
    epoch = Epoch(run_id="", content_hash="", epoch=number, partitions=2)
    return [
        (next_row, [[(b.count, b.data[HEADER_BYTES:].tobytes()) for b in own] for own in dealt])
        for next_row, dealt in source.of(epoch, first_row)
    ]


@pytest.mark.parametrize("shuffle", ["once", "each-epoch", "never"])
@pytest.mark.parametrize("kept_bytes", [0, 30_000, 10**9])
@pytest.mark.parametrize("first_row", [0, 1234])
@pytest.mark.slow
def test_keeping_an_epoch_changes_no_byte(monkeypatch, dataset, shuffle, kept_bytes, first_row):
    monkeypatch.setattr(parcels, "KEPT_BYTES", kept_bytes)
    fresh = Parcels(dataset, Schedule(shuffle=shuffle, epochs=1))
    with closing(Parcels(dataset, Schedule(shuffle=shuffle))) as keeping:
        for number, row in enumerate([first_row, 0, 0, 0], 1):
            assert sent(keeping, number, row) == sent(fresh, number, row)


def test_a_repeated_epoch_is_not_encoded_again(monkeypatch, dataset):
    with closing(Parcels(dataset, Schedule())) as keeping:
        first = sent(keeping, 1)
        monkeypatch.delattr(parcels, "messages_of")
        assert sent(keeping, 2) == first


def test_without_a_temporary_directory_each_epoch_is_encoded(monkeypatch, dataset, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with closing(Parcels(dataset, Schedule())) as keeping:
        assert sent(keeping, 1) == sent(keeping, 2) != []
