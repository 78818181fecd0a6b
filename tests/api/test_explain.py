"""Contributions, effects, intervals and pictures, of linear models and of those with terms."""

import io
import json
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from pytest import approx

from streamsgd import Model
from streamsgd.cli.display import deliver
from streamsgd.cli.options import OutputOptions
from streamsgd.formats.table import Table
from streamsgd.model.export import Export, export_of
from streamsgd.model.pictures import pictures_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published
from streamsgd.model.report import report_of
from streamsgd.model.scored import as_csv
from streamsgd.sklearn import Regressor
from streamsgd.sources import Source
from tests.api.support import python_blocks, rows_for
from tests.support.streams import Topic, fitting

pytestmark = pytest.mark.slow

TERMS = "curve(x) + z*zone"


def drawn(rows, seed=0, shops=1500):
    """With a skewed noise, and a shop that is often rare. Also gives the true parts."""
    random = np.random.default_rng(seed)
    x, z, zone = random.uniform(-2, 2, rows), random.uniform(-1, 1, rows), random.random(rows) < 0.5
    shop = (shops * random.random(rows) ** 3).astype(int)
    parts = {
        "x": 3 * x * x + x,
        "z*zone": np.where(zone, 4, -4) * z,
        "z": 2 * z,
        "shop": np.random.default_rng(99).normal(0, 1.5, shops)[shop],
    }
    noise = random.normal(0, 0.3, rows) + 4 * (random.random(rows) < 0.08)
    columns = {"x": x, "z": z, "zone": np.where(zone, "$a^$", "b"), "shop": [f"s{n}" for n in shop]}
    return pl.DataFrame(columns | {"y": sum(parts.values()) + noise}), parts


@pytest.fixture(scope="module")
def curved():
    frame, parts = drawn(6000)
    model, run = fitting(frame, terms=TERMS)
    return frame, parts, model, run


def predicted(model, frame):
    text = export_of(model, with_state=False).model_dump_json()
    assert len(text) < 500_000
    return Predictor(Export.model_validate_json(text)).predict_table(Table.of(frame))


def coverage(model, frame, truth):
    low, high = predicted(model, frame).intervals().T
    return np.mean((low <= truth) & (truth <= high))


def test_contributions_are_the_true_parts_about_their_means(curved):
    frame, parts, model, _ = curved
    found, effects = predicted(model, frame), report_of(model).effects
    given = found.contributions()
    assert sum(given.values()) == approx(found.scores, abs=1e-9)
    assert given.pop("(base)") == approx(frame["y"].mean(), abs=0.01)
    assert list(given) == list(effects) and {*list(given)[:4]} == {*parts}
    for name, own in given.items():
        assert (own.mean(), own.std()) == approx((0, effects[name]), abs=0.01)
    assert max(np.std(given[name] - parts[name]) for name in ("x", "z", "z*zone")) < 0.15


def test_contributions_add_up_with_gaps_late_fields_and_the_score_limit(tmp_path):
    model, rows = Model(), rows_for("logistic", gaps=True)
    model.learn_many(rows + [row | {"late": row["a"] % 3} for row in rows[:300]])
    rows = [*rows[:20], {"a": 1e6, "zone": "new"}, {"a": -1e6}, {"late": 2}]
    explained, scores = model.explain(rows, impute=True), model.predictions(rows, True).scores
    assert [sum(parts.values()) for parts in explained] == approx(scores)
    assert [np.sign(parts["(limit)"]) for parts in explained] == [0] * 20 + [-1, 1, 0]
    assert explained[0] == model.explain(rows[0]) and explained[0]["late"] == approx(0)

    pl.DataFrame(rows).write_parquet(file := tmp_path / "rows")
    text = io.StringIO()
    with pytest.raises(ValueError, match="1 of 23 rows"):
        text.writelines(as_csv(Source(str(file)), model.predictor(), False, False, explain=True))
    totals = pl.read_csv(text.getvalue().encode()).select("^contribution_.*$").sum_horizontal()
    assert totals[:-1].to_numpy() == approx(scores[:-1])


@pytest.mark.parametrize(("rows", "shops"), [(6000, 1500), (6000, 500)])
def test_intervals_cover_with_a_wide_column_and_for_its_new_categories(rows, shops):
    (frame, parts), (fresh, truth) = drawn(rows, shops=shops), drawn(5000, 1, shops)
    frame, fresh = (
        f.with_columns(y=pl.col("y") - p["x"] - p["z*zone"])
        for f, p in ((frame, parts), (fresh, truth))
    )
    model, _ = fitting(frame)
    assert 0.93 < coverage(model, fresh, fresh["y"].to_numpy()) < 0.97
    strangers = np.random.default_rng(2).normal(0, 1.5, len(fresh)) - truth["shop"]
    fresh = fresh.with_columns(shop=pl.lit("new"))
    assert 0.93 < coverage(model, fresh, fresh["y"].to_numpy() + strangers) < 0.97


def test_intervals_cover_with_terms_from_a_file_and_from_three_partitions(curved):
    (frame, _, model, _), (fresh, _) = curved, drawn(5000, 1)
    topic = Topic(partitions=3, terms=TERMS).send(frame)
    for own in (model, Published(partition.state for partition in topic.partitions)):
        assert 0.93 < coverage(own, fresh, fresh["y"].to_numpy()) < 0.97


@pytest.mark.parametrize(("rows", "width"), [(3000, 350), (3000, 600)])
def test_intervals_cover_with_hundreds_of_numbers(rows, width):
    random, model = np.random.default_rng(0), Model()
    X = random.normal(size=(rows + 3000, width))
    y = X @ random.normal(0, 0.2, width) + random.normal(size=len(X))
    model.learn_many(X[:rows], y[:rows])
    low, high = model.predictions(X[rows:]).intervals().T
    assert 0.93 < np.mean((low < y[rows:]) & (y[rows:] < high)) < 0.97


def test_intervals_of_a_probability_cover_the_true_one():
    (frame, parts), (fresh, truth) = drawn(20_000, shops=600), drawn(3000, 1, 600)
    logits = [(sum(own.values()) - 4) / 3 for own in (parts, truth)]
    frame = frame.with_columns(y=np.random.default_rng(3).logistic(logits[0]) > 0).cast({"y": int})
    model, _ = fitting(frame, terms=TERMS)
    assert 0.93 < coverage(model, fresh, 1 / (1 + np.exp(-logits[1]))) < 0.97


def test_pictures_show_the_true_curve_within_its_band_and_the_true_cross(curved):
    _, parts, model, _ = curved
    curve, cross, line = pictures_of(Predictor(export_of(model, with_state=False)))
    x = np.array(curve.x)
    errors = np.abs(curve.y - (3 * x * x + x - parts["x"].mean()))
    assert np.mean(errors < curve.reach) > 0.7 and np.median(curve.reach) < 0.25
    assert np.polyfit(line.x, line.y, 1)[0] == approx(2, abs=0.2)
    assert (cross.across.column, cross.up.ticks) == ("z", ["$a^$", "b"])
    first, second = cross.slices[""]
    z = np.array(cross.across.ticks, float)
    assert np.subtract(first, second) == approx(8 * z, abs=0.5)


def test_the_printed_report_leads_with_the_strongest_and_the_plot_has_every_term(
    curved, capsys, tmp_path
):
    *_, model, run = curved
    deliver(model, run.curves, OutputOptions(plot=tmp_path / "plot.svg"))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0::2] for line in lines[3:5]] == [["x", "curve"], ["z*zone", "cross"]]
    assert [line.split()[-1] for line in lines if line.startswith("shop")] == ["categories"]
    assert f"terms: {TERMS}" in lines and len(lines) < 25
    assert all(text in (tmp_path / "plot.svg").read_text() for text in ("z*zone", "a^"))


def events(count):
    random, rows = np.random.default_rng(0), []
    for km, hours, note, zone in random.random((count, 4)).tolist():
        at = datetime(2024, 1, 1) + timedelta(hours=1000 * hours)
        row = {"at": f"{at.isoformat()}+02:00", "km": km if km < 0.95 else None}
        row |= {"zone": "nsw"[int(3 * zone)], "tags": ["cold", "big"][: int(7 * note) % 3]}
        row |= {"note": ["No lift, flat 12345", "ring twice please", "门口 thanks"][int(3 * note)]}
        rows.append(row | {"y": np.sin(at.hour) + km * km * zone + note + len(row["tags"])})
    return rows


def test_the_documented_scorer_scores_raw_events(tmp_path):
    terms = "curve(km) + hour(at)*weekday(at) + km*zone*hour(at) + words(note) + items(tags)"
    model, rows = Model(terms=terms, timezone="Asia/Tokyo"), events(600)
    model.learn_many(rows)
    model.save(path := tmp_path / "model.json")
    documented, file = {}, json.loads(path.read_text())
    exec("".join(python_blocks("model-file.md")), documented)
    rows = [*rows[:30], {}, {"at": 1.7e12, "km": 50, "zone": "new", "note": "LIFT?", "tags": [7]}]
    found = [documented["predict"](path, documented["with_derived"](file, row)) for row in rows]
    assert found == approx(Model.load(path).predict_many(rows, impute=True))
    assert found == approx([sum(parts.values()) for parts in model.explain(rows, impute=True)])


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_an_estimator_learns_terms_from_a_frame_of_raw_events(how):
    frame = pl.DataFrame(events(1500)).with_columns(pl.col("at").str.to_datetime(time_zone="UTC"))
    X, y = frame.drop("y"), frame["y"]
    found = getattr(Regressor(terms="auto"), how)(X[:1200], y[:1200])
    assert found.score(X[1200:], y[1200:]) > 0.85
