"""A guess that the data disproves leads to a new plan, and the rows that it cost are learned."""

import pickle

import numpy as np
import polars as pl
import pytest
from pytest import approx

from streamsgd import Model
from streamsgd.api import recent
from streamsgd.features import doubts, encoder
from streamsgd.model.export import export_of
from streamsgd.model.published import Published
from streamsgd.model.report import report_of
from tests.support.streams import Topic, fit, generated, line, live

pytestmark = pytest.mark.slow

EFFECTS = {"1": 0, "2": 9, "3": -4, "4": 6, "5": 1, "L1": 20, "L2": -15, "online": 12}
DIGITS, LETTERS = list("12345"), ["L1", "L2"]


def stores(count, names, seed=0):
    drawn = np.random.default_rng(seed + 100).choice(names, count).tolist()
    pairs = zip(line(count, seed=seed).to_dicts(), drawn, strict=True)
    return [row | {"store": name, "y": row["y"] + EFFECTS[name]} for row, name in pairs]


def counts(rows, mean, capped=0, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    y = random.poisson(mean * np.exp(0.3 * x))
    y[:capped] = y[:capped].clip(max=1)
    return pl.DataFrame({"x": x, "y": y}).to_dicts()


def modelled(rows, **options):
    model = Model(**options)
    model.learn_many(rows)
    return model.report()


def noted(report, *words):
    return any(all(word in note for word in words) for note in report.notes)


both = pytest.mark.parametrize("learn", [live, modelled])


@pytest.mark.parametrize("learn", [fit, live])
@pytest.mark.parametrize("amount", [812.5, 500])
@pytest.mark.parametrize("every", [1000, 20])
def test_nothing_and_an_amount_are_never_classes(learn, amount, every):
    frame = line(4000).with_columns(y=(pl.int_range(4000) % every == 7) * amount)
    assert learn(frame).loss == "squared"


@pytest.mark.parametrize(
    ("pair", "loss"), [((1, 2), None), ((0, 4), None), ((0.0, 7.5), "logistic")]
)
def test_numbered_classes_are_still_classes(pair, loss):
    frame = generated("logistic", 1500).with_columns(pl.col("y").replace([0, 1], pair))
    assert fit(frame, loss=loss).loss == live(frame, loss=loss).loss == "logistic"


@both
@pytest.mark.parametrize(("mean", "capped"), [(0.05, 1000), (1, 3000), (0.5, 30_000)])
def test_counts_that_look_like_classes_are_learned_as_numbers(learn, mean, capped):
    rows = counts(capped + 10_000, mean, capped)
    report = learn(rows)
    assert (report.loss, report.theta) == ("squared", learn(rows, loss="squared").theta)
    assert (report.rows_learned, report.rows_rejected) == (len(rows), 0)
    assert noted(report, "new plan", '"y"')


@both
def test_a_few_strays_leave_the_plan_alone(learn):
    rows = generated("logistic", 20_000).with_columns(rooms=pl.int_range(20_000) % 4).to_dicts()
    for at in range(1500, 20_000, 1000):
        rows[at]["y"], rows[at + 1]["rooms"], rows[at + 2]["x0"] = 2, "oops", "A1"
    rows[5000]["rooms"] = "2b"
    report = learn(rows)
    assert (report.loss, report.columns["rooms"].kind) == ("logistic", "number")
    assert (report.rows_rejected, noted(report, "new plan")) == (58, False)


def test_a_run_of_markers_for_unknown_leaves_the_classes_alone():
    rows = counts(3000, 0.1, capped=3000) + [{"x": 0.5, "y": -9999}] * 40
    assert (live(rows).loss, live(rows).rows_rejected) == ("logistic", 40)


@pytest.mark.parametrize("expired", [False, True])
def test_a_stray_that_the_new_plan_rejects_too_is_reported_once(expired):
    topic, later = Topic().send(stores(2000, DIGITS)), stores(100, LETTERS)
    later[1]["x"] = 1e200
    later[1] = dict(sorted(later[1].items()))
    (topic.expire() if expired else topic).send(later)
    assert topic.reasons() == ['"x" is 1e+200, beyond the limit of 1e100']


@both
def test_what_the_user_has_named_is_no_guess(learn):
    assert learn(counts(4000, 1, 2000), loss="logistic").loss == "logistic"
    rows = stores(1500, DIGITS) + stores(500, LETTERS)
    assert learn(rows, numeric=["store"]).rows_rejected == 500


@both
@pytest.mark.parametrize("later", [LETTERS, ["online"], DIGITS * 10 + ["L1"]], ids=str)
def test_digits_and_then_letters_are_categories(learn, later):
    rows = stores(6000, DIGITS) + stores(2000, later, seed=1)
    report = learn(rows)
    assert report.theta == learn(rows, categorical=["store"]).theta
    assert (report.rows_learned, report.rows_rejected) == (8000, 0)


@pytest.mark.parametrize("first", [0, 1])
def test_it_does_not_matter_which_partition_proposes(first):
    logs = [stores(3000, DIGITS), stores(3000, LETTERS, seed=1)]
    topic, told = Topic(partitions=2), Topic(partitions=2, categorical=["store"])
    for partition in (first, 1 - first):
        topic.send(logs[partition], partition)
        told.send(logs[partition], partition)
    assert (topic.report().theta, topic.reasons()) == (told.report().theta, [])


@pytest.mark.parametrize("expired", [False, True])
def test_batches_and_restarts_change_no_bit_of_two_new_plans(expired):
    rows = stores(2500, DIGITS) + stores(2500, DIGITS * 20 + LETTERS, seed=1)
    for at, row in enumerate(rows[4000:]):
        row |= {"late": at / 7 if at % 5 else "pending", f"key{at // 100}": 1.5}
    whole, pieces = Topic().send(rows[:2000]), Topic().send(rows[:2000])
    for topic in (whole, pieces) if expired else ():
        topic.expire()
    whole.send(rows[2000:])
    for start in range(2000, 5000, 37):
        pieces.send(rows[start : start + 37]).restart()
    assert pieces.stored() == whole.stored()
    assert (whole.report().rows_learned, whole.report().columns["late"].kind) == (5000, "number")


@pytest.mark.parametrize("options", [{}, {"optimizer": "adaptive"}, {"alpha": 0.01}], ids=str)
def test_without_the_log_a_column_changes_its_type_and_the_rest_stays(options):
    topic = Topic(**options).send(stores(20_000, DIGITS)).expire()
    before = topic.report().coefficients["x"]
    report = topic.send(stores(4, LETTERS, seed=1)).report()
    assert (report.rows_learned, report.rows_rejected) == (20_004, 0)
    assert report.columns["store"].kind == "category"
    assert report.coefficients["x"] == approx(before, abs=0.5 if options else 0.02)
    found = topic.send(stores(20_000, DIGITS + LETTERS, seed=2)).report().coefficients
    assert found["store=L1"] - found["store=2"] == approx(11, abs=0.5)


def test_checkpoints_of_two_plans_are_never_merged():
    topic = Topic(partitions=2).send(counts(4000, 1, capped=4000))
    old = topic.partitions[0].state.clone()
    new = topic.send(counts(1000, 3, seed=1)).partitions[1].state
    new.position.generation = 1
    model = Published([old, new])
    assert model.is_rolling_back
    assert report_of(model).theta == report_of(Published([new])).theta


@pytest.mark.parametrize("kept", [250_000, 1500], ids=["all", "the latest"])
@pytest.mark.parametrize("kind", ["loss", "type"])
def test_a_model_comes_to_the_same_bits_however_it_is_called(monkeypatch, kept, kind):
    monkeypatch.setattr(recent, "_MOST_ROWS", kept)
    rows = counts(4000, 1, capped=3000)
    if kind == "type":
        rows = [row | {"store": int(row["store"])} for row in stores(3000, DIGITS)]
        rows += stores(1000, LETTERS, seed=1)
    at_once, in_turn, in_threes = Model(), Model(), Model()
    at_once.learn_many(rows)
    for at, row in enumerate(rows):
        in_turn.predict_one({"x": 0.0, "store": 1}, impute=True)
        in_turn.learn_one(row)
        if at % 3 == 0:
            in_threes.learn_many(rows[at : at + 3])
    assert at_once.report() == in_turn.report() == in_threes.report()
    assert (in_turn.report().rows_rejected, in_turn.rejections) == (0, [])
    assert kept < len(rows) or at_once.report().theta == live(rows).theta


def test_a_stored_model_keeps_what_it_knew_and_the_rows_in_doubt(tmp_path):
    model = Model()
    model.learn_many(stores(5000, DIGITS) + stores(2, LETTERS))
    model.save(tmp_path / "model.json")
    for copy in (pickle.loads(pickle.dumps(model)), Model.load(tmp_path / "model.json")):
        copy.learn_many(stores(500, LETTERS, seed=1))
        assert copy.report().rows_rejected == 0
        assert copy.predict_one({"x": 1, "store": "L1"}) == approx(23, abs=0.5)


def test_an_export_holds_no_rejected_message():
    state = Topic().send(stores(2000, DIGITS) + stores(2, LETTERS)).partitions[0].state
    exported = export_of(Published([state])).checkpoint()
    assert (len(state.features.strays.values), exported.features.strays.values) == (2, [])


@both
@pytest.mark.parametrize("pending", [1, 400])
@pytest.mark.parametrize("whole", [False, True])
def test_a_late_number_may_begin_with_a_word(learn, pending, whole):
    rows, fees = line(5000).to_dicts(), np.random.default_rng(5).uniform(0, 900, 3000)
    for at, (row, fee) in enumerate(zip(rows[2000:], fees.round(0 if whole else 2), strict=True)):
        row |= {"fee": "pending" if at < pending else fee, "y": row["y"] + (fee - 450) / 1000}
    report = learn(rows)
    assert (report.coefficients["fee"], report.rows_rejected) == (approx(0.001, abs=3e-4), 0)


@pytest.mark.parametrize(("word", "kind"), [("pending", "number"), ("L1", "category")])
def test_a_late_field_of_few_numbers_is_judged_by_its_word(word, kind):
    rows = line(1500).to_dicts() + stores(500, DIGITS)
    rows[1500]["store"] = word
    assert live(rows).columns["store"].kind == kind


@both
def test_a_late_column_that_is_named_as_categories_is_never_an_id(learn):
    rows = line(4000).to_dicts()
    for at, row in enumerate(rows[2000:]):
        row["shop"] = f"s{at % 400}"
    assert learn(rows, categorical=["shop"]).columns["shop"].categories == 400


@both
@pytest.mark.parametrize("spell", [int, "u{}".format])
@pytest.mark.parametrize("repeats", [1, 8])
def test_an_id_that_was_sent_twice_is_still_an_id(learn, spell, repeats):
    ids = np.random.default_rng(0).permutation(1500)
    ids[500 : 500 + repeats] = ids[:repeats]
    report = learn(line(1500).with_columns(order_id=pl.Series(map(spell, ids.tolist()))).to_dicts())
    assert list(report.coefficients) == ["x"]


def test_keys_of_a_large_pool_are_not_taken_for_ids():
    users = np.random.default_rng(0).integers(40_000, size=8000)
    report = live(line(8000).with_columns(user_id=users))
    assert (report.columns["user_id"].kind, report.provisional) == ("category", False)


@both
@pytest.mark.parametrize(
    ("value", "first"),
    [(1.5, 0), (1.5, 1500), ({"n": 2}, 0), ({"n": 2}, 1500), ("seen", 0)],
    ids=str,
)
def test_a_map_of_ids_is_left_out_and_its_messages_are_learned(learn, first, value):
    rows = line(3000).to_dicts()
    for at, row in enumerate(rows[first:]):
        row["cart"] = {"items": {f"u{at}": value}, "size": at % 5}
    report = learn(rows)
    assert (report.rows_learned, set(report.coefficients)) == (3000, {"x", "cart.size"})
    assert noted(report, '"cart.items"', "left out")


def test_a_map_whose_ids_come_a_few_times_is_left_out_when_it_fills_the_model(monkeypatch):
    for module in (encoder, doubts):
        monkeypatch.setattr(module, "MAX_FIELDS", 100)
    rows = [row | {"seen": {f"u{at // 5}": at % 3}} for at, row in enumerate(line(2000).to_dicts())]
    report = live(rows)
    assert (report.rows_learned, list(report.coefficients)) == (2000, ["x"])


@pytest.mark.parametrize("first", [0, 1500])
def test_an_object_whose_keys_recur_is_learned(first):
    rows, keys = line(2500).to_dicts(), np.random.default_rng(0).integers(3000, size=(2500, 5))
    for row, own in zip(rows[first:], keys.tolist(), strict=False):
        row["words"] = {f"w{key}": 1 for key in own}
    assert len(live(rows).coefficients) > 2000
