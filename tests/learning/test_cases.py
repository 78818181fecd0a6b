"""Awkward numbers and shapes of data, each as a file and as another producer's stream."""

import json

import numpy as np
import polars as pl
import pytest
from pytest import approx

from tests.support.streams import Topic, fit, generated, line, live

both = pytest.mark.parametrize("learn", [fit, live])
ROW = pl.int_range(pl.len())


def noted(report, *words):
    return any(all(word in note for word in words) for note in report.notes)


def normal(rows, seed=1):
    return np.random.default_rng(seed).normal(size=rows)


@both
def test_large_features_need_no_tuning_and_a_wild_alpha_is_called_diverged(learn):
    x = np.random.default_rng(0).uniform(800, 4000, 3000)
    frame = pl.DataFrame({"x": x, "y": 150 * x + 20000})
    assert learn(frame).coefficients["x"] == approx(150, rel=1e-10)
    assert learn(frame, alpha=0.01, standardize=False).verdict == "diverged"
    assert learn(frame, alpha=5).verdict == "diverged"


@both
@pytest.mark.parametrize("options", [{}, {"alpha": 0.01}, {"optimizer": "adaptive"}], ids=str)
def test_a_constant_column_has_no_weight_until_it_varies(learn, options):
    frame = line(4000).with_columns(c=pl.when(ROW < 2000).then(7.3).otherwise(7.4))
    constant = learn(frame[:2000], **options)
    assert constant.coefficients["c"] == 0
    assert noted(constant, "Constant", '"c"')
    varied = learn(frame, **options)
    assert varied.coefficients["x"] == approx(2, abs=0.3)
    assert abs(varied.coefficients["c"]) * 0.1 < 1  # its whole step counts for less than the noise
    assert varied.rolling_cost < 0.6


@both
def test_tiny_values_and_huge_offsets_are_not_taken_for_constants(learn):
    x, i = (1 + normal(2000)) * 1e-12, np.arange(2000.0)
    assert learn(pl.DataFrame({"x": x, "y": 4e12 * x})).coefficients["x"] == approx(4e12)
    clock = learn(pl.DataFrame({"x": 1790000000000 + 10 * i, "y": 0.5 * i}))
    assert (clock.coefficients["x"], clock.changes) == (approx(0.05), 0)


@both
@pytest.mark.parametrize("absurd", [1e200, np.inf])
def test_an_absurd_row_is_as_if_it_never_came(learn, absurd):
    frame = line(1000)
    report = learn(pl.concat([frame[:400], pl.DataFrame({"x": absurd, "y": 1.0}), frame[400:]]))
    assert (report.rows_rejected > 0, report.theta) == (True, approx(learn(frame).theta, 1e-12))


@both
@pytest.mark.parametrize("loss", ["squared", "poisson", "huber", "quantile"])
@pytest.mark.parametrize("optimizer", ["second-order", "adaptive", "sgd"])
@pytest.mark.slow
def test_huge_values_that_are_too_common_to_be_absurd_leave_the_state_finite(
    learn, loss, optimizer
):
    frame = generated(loss, 300).with_columns(
        x0=pl.when(ROW % 5 == 1).then(1e99).otherwise("x0"),
        y=pl.when(ROW % 5 == 2).then(1e99).otherwise("y"),
    )
    options = {"max_epochs": 5} if learn is fit else {}
    assert learn(frame, loss=loss, optimizer=optimizer, **options).rows_rejected == 0


def test_missing_numbers_are_imputed_and_counted_and_infinite_ones_rejected():
    odd = [b'{"x":%s,"z":1,"y":1}' % cell for cell in (b"null", b'""', b"NaN", b'"NaN"', b"1e999")]
    rows = line(1500).with_columns(z=normal(1500)).to_dicts()
    for at in (0, 500, 1200):
        report = live([*rows[:at], *odd, {"z": 1, "y": 1}, *rows[at:]])
        assert (report.columns["x"].missing, report.rows_rejected) == (5, 1)
        assert report.coefficients["x"] == approx(2, abs=0.1)
        assert noted(report, "imputed", '"x"')


@both
def test_a_missing_number_stands_at_the_mean_of_all_rows(learn):
    frame = generated("squared", 2000).with_columns(
        pl.when(ROW % 7 > 0).then("x1"), pl.when(ROW % 5 != 2).then("x2")
    )
    filled = fit(frame.with_columns(pl.col("x1", "x2").fill_null(strategy="mean")))
    assert learn(frame).coefficients == approx(filled.coefficients, rel=1e-9)


def test_the_rolling_cost_recovers_from_a_huge_one():
    rows = [{"x": 0, "y": y} for y in (2**0.5 * 1e9, *[0.5**0.5] * 3)]
    assert live(rows, alpha=1e-300, window=3, loss="squared").rolling_cost == approx(0.25)


@both
@pytest.mark.parametrize("loss", ["squared", "logistic", "huber"])
def test_dependent_columns_are_named_and_do_no_harm(learn, loss):
    frame = generated(loss, 2000)
    plain = learn(frame, loss=loss)
    report = learn(frame.with_columns(x9="x0").to_dummies("zone"), loss=loss)
    assert noted(report, "collinear", '"x9"', '"zone_w"')
    found = report.coefficients
    assert found["x0"] + found["x9"] == approx(plain.coefficients["x0"], rel=0.01)
    assert found["zone_w"] - found["zone_e"] == approx(plain.coefficients["zone=w"], rel=0.03)


@pytest.mark.parametrize("first", [300, 1300])
def test_fields_are_matched_by_name_as_they_come_and_go(first):
    a, b = normal((2, 3000)).tolist()
    rows = [{"a": a[i], "y": 2 * a[i]} for i in range(first)]
    rows += [{"y": 2 * a[i] + 3 * b[i], "b": b[i], "a": a[i]} for i in range(first, 2500)]
    rows += [{"b": b[i], "y": 3 * b[i]} for i in range(2500, 3000)]
    report = live(rows)
    assert report.coefficients == approx({"a": 2, "b": 3}, abs=0.05)
    assert first < 1000 or noted(report, "absent in the first", '"b"')
    assert noted(live(rows, features=("a",)), "--features", '"b"')


@pytest.mark.parametrize("late", [False, True], ids=["category", "column"])
def test_a_new_category_is_learned_at_once_and_withdraws_the_verdict(late):
    north = line(20_000) if late else line(20_000).with_columns(zone=pl.lit("north"))
    topic = Topic(epoch_size=1000).send(north)
    assert topic.report().verdict == "converged"
    report = topic.send(
        line(20, seed=1).with_columns(pl.col("y") + 40, zone=pl.lit("south"))
    ).report()
    assert report.verdict == "learning"
    name = "zone=(missing)" if late else "zone=south"
    assert abs(report.coefficients[name]) == approx(40, abs=1)


@both
def test_ids_are_named_and_left_out(learn):
    frame = line(200_000).with_columns(id=ROW, token="t" + ROW.cast(pl.String))
    report = learn(frame)
    assert list(report.coefficients) == ["x"]
    assert noted(report, '"id"', "an id")
    assert noted(report, '"token"', "an id")


@pytest.mark.parametrize("options", [{}, {"alpha": 0.01}], ids=str)
def test_ids_that_appear_late_leave_the_state_bounded(options):
    topic = Topic(**options).send(line(2000))
    topic.send(line(30_000, seed=1).with_columns(order_id=ROW, token="t" + ROW.cast(pl.String)))
    report = topic.report()
    assert (list(report.coefficients), report.optimizer != "adaptive") == (["x"], True)
    assert noted(report, '"order_id"', "an id")
    assert noted(report, '"token"', "an id")
    assert len(topic.stored()[0]) < 20_000


@both
@pytest.mark.parametrize("labels", [(-1, 1), (False, True), ("no", "yes"), ("0", "1")], ids=str)
def test_any_spelling_of_two_classes_gives_the_same_theta(learn, labels):
    frame = generated("logistic", 1500)
    spelled = frame.with_columns(pl.col("y").replace_strict([0.0, 1.0], labels))
    assert learn(spelled).theta == learn(frame).theta


@both
@pytest.mark.parametrize("at", [10, 1400])
def test_a_stray_class_is_rejected(learn, at):
    frame = generated("logistic", 1500)
    frame[at, "y"] = 2
    report = learn(frame)
    assert (report.loss, report.rows_rejected * 1499) == ("logistic", report.rows_learned)


@both
def test_a_target_with_more_words_has_a_class_for_each(learn):
    assert learn(generated("squared", 1500), "zone").labels == ("e", "n", "s", "w")


def test_one_class_for_a_long_time_does_no_harm():
    frame = pl.DataFrame({"x": normal(2000)}).with_columns(y=(ROW >= 1900).cast(pl.Int64))
    frame = frame.with_columns(pl.col("x") + 2 * pl.col("y"))
    topic = Topic().send(frame[:1900])
    assert "--loss" in topic.report().advice
    for report in (topic.send(frame[1900:]).report(), fit(frame)):
        assert report.loss == "logistic"
        assert report.coefficients["x"] == approx(2, abs=0.3)
        assert report.scores.keys() == report.baseline_scores.keys()


@both
@pytest.mark.parametrize("options", [{}, {"alpha": 0.05}, {"standardize": False}], ids=str)
def test_coefficients_are_in_the_datas_own_units(learn, options):
    x = 50 + 8 * normal(20_000)
    report = learn(pl.DataFrame({"x": x, "y": 2 * x - 7}), **options)
    assert (report.intercept, report.coefficients["x"]) == approx((-7, 2), rel=0.01)


def test_the_spelling_of_a_message_does_not_matter():
    rows = line(1500).select((pl.all() * 2).round() / 2).to_dicts()
    ways = [
        lambda row: {name: str(value) for name, value in row.items()},
        lambda row: {name: int(v) if v.is_integer() else v for name, v in row.items()},
        lambda row: json.dumps(row, indent=2).encode(),
    ]
    assert live([ways[i % 3](row) for i, row in enumerate(rows)]).theta == live(rows).theta


@both
def test_integer_codes_are_categories_unless_the_user_says_otherwise(learn):
    frame = line(1500).with_columns(zone_id=ROW % 3, rooms=ROW % 2)
    assert set(learn(frame).coefficients) == {"x", "rooms", "zone_id=1", "zone_id=2"}
    overruled = learn(frame, numeric=("zone_id",), categorical=("rooms",))
    assert set(overruled.coefficients) == {"x", "rooms=1", "zone_id"}


def test_nested_fields_booleans_and_dates():
    rows = [
        {"at": f"2024-01-{i % 28 + 1:02}", "car": {"x": row["x"], "new": i % 2 > 0}, "y": row["y"]}
        for i, row in enumerate(line(1500).to_dicts())
    ]
    report = live(rows)
    assert report.coefficients == approx({"car.new": 0, "car.x": 2}, abs=0.2)
    assert noted(report, '"at"', "a date")


@pytest.mark.parametrize("first", ["NaN", " ", "n/a", 1e200])
def test_a_late_field_is_typed_by_its_first_real_value_however_it_is_batched(first):
    rows = line(1500).to_dicts()
    rows[1200] |= {"leak": first, "p": first} | ({} if first == 1e200 else {"city": first})
    for i, row in enumerate(rows[1210:]):
        row |= {"leak": row["y"], "p": i / 100, "city": "ab"[i % 2]}
    whole = Topic(ignore=["leak"]).send(rows)
    assert whole.stored() == Topic(ignore=["leak"]).send(rows[:1205]).send(rows[1205:]).stored()
    report = whole.report()
    assert report.rows_rejected == (first == 1e200)
    assert {"p", "city=b"} <= report.coefficients.keys()
    assert "leak" not in report.coefficients


@both
def test_long_class_labels_are_learned(learn):
    frame = line(1200).with_columns(y=pl.lit("a" * 150) + (pl.col("y") > 1).cast(pl.String))
    assert learn(frame).rows_learned >= 1200


@both
def test_a_version_is_not_taken_for_a_date(learn):
    frame = line(1200).with_columns(app_version="2.1." + (10 + ROW % 2).cast(pl.String))
    assert "app_version=2.1.11" in learn(frame).coefficients


def test_a_stray_among_numbers_means_what_it_would_alone():
    rows = line(1400).to_dicts()
    for i, text in enumerate(["n/a", "2.5", "", "true", "1e200"]):
        rows[1200 + i]["x"] = text
    whole, apart = Topic().send(rows), Topic().send(rows[:1200])
    for row in rows[1200:1205]:
        apart.send([row])
    assert whole.stored() == apart.send(rows[1205:]).stored()
    assert whole.reasons() == apart.reasons()
    assert whole.report().rows_rejected == 3  # the blank leaves its row with no feature
