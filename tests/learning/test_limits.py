import numpy as np
import polars as pl

from streamsgd.features import encoder
from streamsgd.model import report as reports
from tests.support.streams import Topic, fit, line

ROWS = [{"x": i % 7, "y": 2.5 * (i % 7) + i % 3, f"key{i // 4}": 1} for i in range(2400)]


def test_fields_past_the_limit_are_left_out_and_their_rows_learned(monkeypatch):
    for module in (encoder, reports):
        monkeypatch.setattr(module, "MAX_FIELDS", 11)
    report = Topic().send(line(1000)).send(ROWS[:100]).report()
    assert (report.rows_learned, len(report.columns)) == (1100, 11)
    assert any("limit of 11 fields" in note for note in report.notes)


def test_thousands_of_categories_on_a_stream_are_not_taken_for_ids():
    shops = pl.Series("shop", np.random.default_rng(0).integers(3000, size=9000)).cast(str)
    report = Topic().send(line(9000).with_columns(("shop " + shops).alias("shop"))).report()
    assert (report.columns["shop"].kind, report.provisional) == ("category", False)


def test_a_spreadsheets_day_numbers_are_a_date():
    report = fit(line(200).with_columns(order_date=45_000 + pl.int_range(200) // 3))
    assert report.columns["order_date"].reason == "a date"


def test_a_weight_that_drowns_all_others_leaves_the_baseline_finite():
    frame = line(1100).with_columns(pl.col("y") > 1, w=1.0)
    heavy = [{"x": 1.0, "y": True, "w": 1e20}, {"x": -1.0, "y": False, "w": 1.0}]
    report = Topic(weight="w").send(frame).send(heavy).report()
    assert 0 < report.baseline_scores["log_loss"] < 1


def test_a_weight_that_drowns_all_others_leaves_the_target_a_deviation():
    topic = Topic(weight="w").send(line(1100).with_columns(w=1.0))
    assert topic.send([{"x": 1.0, "y": 1e-20, "w": 1e50}]).report().rows_learned == 1101
    assert topic.partitions[0].state.model.scores.target_deviation > 0
