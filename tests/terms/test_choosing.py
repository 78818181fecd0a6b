from dataclasses import replace

import numpy as np
import pytest

from streamsgd.errors import UsageError
from streamsgd.learning.examples import Examples
from streamsgd.terms import choosing
from streamsgd.terms.sample import TermSample
from streamsgd.terms.summands import Summand
from streamsgd.terms.text import text_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROWS = 1500


def sample_of(columns, target, loss="squared", **options):
    """Floats are dense numbers. Any other cell is a label, a list of them, or a sparse number."""
    numbers = [n for n, c in columns.items() if isinstance(c, np.ndarray) and c.dtype == float]
    codes, pairs, bounds = {}, [], [0]
    for row in range(len(target)):
        for name in (name for name in columns if name not in numbers):
            cell = columns[name][row]
            for label in cell if isinstance(cell, list) else [cell]:
                label, value = ("", label) if isinstance(label, float) else (str(label), 1.0)
                pairs.append((codes.setdefault((name, label), len(codes)), value))
        bounds.append(len(pairs))
    dense = np.array([columns[name] for name in numbers]).reshape(-1, len(target)).T
    found, values = np.reshape(pairs, (-1, 2)).T
    features, weights = dict(enumerate(codes)), np.ones(len(target))
    given = np.array(bounds), found.astype(np.int64), values, features, 1.0 * target, weights
    return TermSample(Examples(dense, *given, complete=False), numbers, loss, **options)


def choose(sample, text):
    return choosing.choose(sample, text).terms


def chosen(sample, text="auto"):
    return set(text_of(choose(sample, text)).split(" + "))


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def columns(random):
    return {name: random.normal(size=ROWS) for name in "abcd"} | {
        "zone": random.integers(4, size=ROWS)
    }


@pytest.fixture
def score(columns):
    return np.sin(2 * columns["a"]) + columns["b"] * (columns["zone"] - 1.5) / 2 + columns["c"] / 2


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile", "logistic", "poisson", "classes"])
def test_every_loss_finds_the_curve_and_the_cross(loss, columns, score, random):
    sample = sample_of(columns, 1e6 * (score + random.normal(0, 0.5, ROWS)), "squared")
    if loss == "classes":
        target = np.argmax(np.outer(score, [-1, 0, 1]) + random.gumbel(size=(ROWS, 3)), axis=1)
        sample = sample_of(columns, target, "logistic", classes=3)
    elif loss == "logistic":
        sample = sample_of(columns, score > random.logistic(size=ROWS), loss)
    elif loss == "poisson":  # overdispersed
        sample = sample_of(columns, random.poisson(np.exp(score) * random.gamma(4, 9, ROWS)), loss)
    else:
        sample = replace(sample, loss=loss, quantile=0.8)
    found = chosen(sample)
    assert found >= {"curve(a)", "b*zone"} and len(found) <= 4


@pytest.mark.parametrize("kind", ["plain", "exact", "absurd", "heavy", "uneven", "stretch", "flat"])
def test_straight_lines_get_no_terms(kind, columns, random):
    noise = random.normal(size=ROWS)
    noise = {"exact": 0, "heavy": np.exp(1.5 * noise), "uneven": noise * np.exp(columns["a"])}.get(
        kind, noise
    )
    target = (30 + 2 * columns["a"] - columns["b"] + columns["zone"] + noise) * (kind != "flat")
    if kind == "absurd":
        target[7], columns["a"][9] = 1e12, -1e12
    target[500:530] *= 60 if kind == "stretch" else 1
    assert chosen(sample_of(columns, target)) == {"linear"}


def test_a_cross_is_found_among_many_columns_though_neither_matters_alone(random):
    columns = {f"x{j}": random.normal(size=ROWS) for j in range(150)}
    target = np.sign(columns["x7"] * columns["x99"]) + random.normal(size=ROWS)
    found = chosen(sample_of(columns, target))
    assert "x7*x99" in found and len(found) <= 4


def test_knots_close_in_on_a_jump(random):
    km = random.lognormal(1, 0.7, 5000)
    [term] = choose(sample_of({"km": km}, 8 * (km > 8) + random.normal(size=5000)), "auto").terms
    knots = np.array(term.axes[0].knots)
    assert knots[knots > 8].min() - knots[knots <= 8].max() < 0.5


def test_a_wide_column_stays_outside_and_hides_no_curve(random):
    shop, x = random.integers(400, size=4000), random.normal(size=4000)
    target = random.normal(0, 20, 400)[shop] + np.cos(2 * x) / 2 + random.normal(size=4000)
    terms = choose(sample_of({"shop": shop, "x": x}, target), "auto")
    assert [term.axes[0].column for term in terms.terms] == ["x"]


def test_the_choice_does_not_depend_on_the_codes(columns, score):
    sample = sample_of(columns | {"tie": np.arange(ROWS) % 5}, score.round())
    features = {9 * (20 - code): feature for code, feature in sample.examples.features.items()}
    examples = replace(sample.examples, codes=9 * (20 - sample.examples.codes), features=features)
    assert choose(sample, "auto") == choose(replace(sample, examples=examples), "auto")


def test_the_terms_fit_the_budget_and_a_text_gives_them_again(columns, score, random):
    sample = sample_of(columns, score + random.normal(0, 0.3, ROWS))
    terms = choose(sample, "auto")
    again = choose(sample, text_of(terms))
    assert text_of(again) == text_of(terms) and again.size == pytest.approx(terms.size, rel=0.3)
    assert 0 < choose(replace(sample, most_cells=30), "auto").size <= 30 < terms.size
    with pytest.raises(UsageError, match="raise --max-terms"):
        choose(replace(sample, most_cells=30), text_of(terms))


def test_a_text_gets_just_what_it_names(columns, score, caplog):
    sample = sample_of(columns | {"same": np.ones(ROWS)}, score)
    assert chosen(sample, "curve(d) + c*d*zone + a + curve(same)") == {"curve(d)", "c*d*zone"}
    assert '"same" has not varied' in caplog.text
    assert chosen(sample, "a + b") == chosen(sample, "linear") == {"linear"}


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        ("a*zones", '"zones" is not a feature of the model. Did you mean "zone"'),
        ("curve(zone)", '"zone" is not a number'),
        ("a*items(tags)", "can't be crossed"),
        ("curve(tip)", '"tip" is in too few rows'),
    ],
)
def test_a_text_that_does_not_fit_the_columns_is_refused(text, mistake, columns, score):
    more = {"items(tags)": [["x", "y"]] * ROWS, "tip": [[2.0], []] * (ROWS // 2)}
    with pytest.raises(UsageError, match=mistake):
        choose(sample_of(columns | more, score, bags=["items(tags)"]), text)


def test_cycles_that_the_sample_barely_covers_are_left_free_to_be_learned(random):
    columns = {"hour(at)": 9 + random.random(ROWS) / 100, "weekday(at)": ["Tue"] * ROWS}
    sample = sample_of(columns, random.normal(size=ROWS), cycles={"hour(at)": 24})
    weekday, hour = choose(sample, "auto").terms
    assert len(weekday.labels) == 7 and hour.axes[0].knots[::24] == (0, 24)
    assert max(*weekday.strengths, *hour.strengths) <= 10
    covariance = np.linalg.inv(hour.prior())
    assert covariance[0, -1] > 0.999 * covariance[0, 0]


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "quantile"])
def test_awkward_columns_give_sound_priors(loss, columns, score, random):
    columns["a"][::9] = np.nan
    columns |= {
        "twin": columns["b"], "none": np.full(ROWS, np.nan), "same": np.ones(ROWS),
        "vast": 1e100 * random.random(ROWS), "tiny": 1e-200 * random.random(ROWS),
        "flag": 1.0 * (score > 1), "id": np.arange(ROWS), "tip": [[1e90], [], []] * (ROWS // 3),
        "words(note)": [["no", "lift"][: row % 3] for row in range(ROWS)],
    }  # fmt: skip
    columns = {name: column[:200] for name, column in columns.items()}
    bags = ["words(note)", "items(empty)"]
    for target in (score[:200] > 0, np.zeros(200)):
        for text in (
            "auto",
            "curve(tiny) + vast*a + curve(flag) + curve(none) + id*b + words(note)",
        ):
            terms = choose(sample_of(columns, target, loss, bags=bags), text)
            assert ("no", "lift") in [term.labels for term in terms.terms]
            assert all(np.linalg.eigvalsh(term.prior()).min() > 0 for term in terms.terms)


def test_the_search_and_the_learner_have_the_same_prior(columns, score):
    columns["a"][::9] = np.nan
    sample = sample_of(columns, score, cycles={"d": 3})
    for term in choose(sample, "a*d*zone").terms:
        summand = Summand(np.empty((0, term.size)), term.axes)
        summand.strengths = np.array(term.strengths)
        np.testing.assert_allclose(summand.prior(), term.prior(), atol=1e-9 * term.prior().max())


@pytest.mark.parametrize("text", ["auto", "curve(a) + b*zone"])
@pytest.mark.parametrize("rows", [4, 150])
def test_a_bad_stretch_is_left_out(rows, text, columns, score, random):
    target = 30 + score + random.normal(0, 0.5, ROWS)
    target[500 : 500 + rows] *= 8
    terms, is_steady = choosing.choose(sample_of(columns, target, starts=[0]), text)
    assert set(text_of(terms).split(" + ")) >= {"curve(a)", "b*zone"}
    assert not is_steady[500 : 500 + rows].any() and is_steady.sum() > ROWS - rows - 10


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_what_came_before_a_change_is_left_out_in_each_partition(loss, columns, random):
    is_old = np.arange(ROWS) % 750 < 375
    score = 3 * columns["a"] * np.sign(columns["b"]) * np.where(is_old, -1, 1)
    target = score + random.logistic(size=ROWS)
    sample = sample_of(columns, target > 0 if loss == "logistic" else target, loss, starts=[0, 750])
    terms, is_steady = choosing.choose(sample, "auto")
    assert "a*b" in text_of(terms)
    assert is_steady[is_old].mean() < 0.02 and is_steady[~is_old].mean() > 0.85


@pytest.mark.parametrize("kind", ["heavy", "sorted", "sorted labels", "sorted feature", "keyed"])
def test_heavy_tails_sorted_rows_and_unlike_partitions_are_kept(kind, columns, score, random):
    noise = random.normal(size=ROWS)
    target = {
        "heavy": score + np.exp(2.5 * noise),
        "sorted labels": 1.0 * (score > noise),
        "keyed": score + noise + 5 * (np.arange(ROWS) < 750),
    }.get(kind, np.exp(score + noise / 4))
    by = {"sorted": target, "sorted labels": target, "sorted feature": columns["a"]}
    order = np.argsort(by.get(kind, np.arange(ROWS)), kind="stable")
    loss = "logistic" if kind == "sorted labels" else "squared"
    columns = {name: column[order] for name, column in columns.items()}
    sample = sample_of(columns, target[order], loss, starts=[0, 750])
    assert choosing.choose(sample, "auto").is_steady.all()


def test_neither_a_time_nor_a_nearly_empty_column_is_crossed(columns, random):
    columns["d"][19:] = np.nan
    target = (
        np.abs(columns["a"]) * (1 + columns["b"]) + 9 * np.nan_to_num(columns["d"]) * columns["c"]
    )
    found = chosen(sample_of(columns, target + random.normal(size=ROWS), times=["a"]))
    assert not {"a", "d"} & {name for term in found for name in term.split("*")}
    assert "curve(a)" not in found
