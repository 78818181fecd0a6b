"""A model too wide for the default optimizer, against Vowpal Wabbit."""

import numpy as np
import polars as pl
import pytest

from benchmarks.quality import wabbit
from streamsgd.learning.scores import COST, WEIGHT
from streamsgd.model.published import Published
from tests.support.streams import Topic, checked_report, fitting

ROWS, HELD_OUT, ADS = 200_000, 30_000, 100_000


def log_loss(scores, y):
    return np.mean(np.logaddexp(0, scores) - y.to_numpy() * scores)


@pytest.fixture(scope="module", params=["even", "skewed"])
def clicks(request):
    """The rows to learn, those held out, and Vowpal Wabbit's log loss on each."""
    random, rows = np.random.default_rng(0), ROWS + HELD_OUT
    ad = (ADS * random.random(rows) ** (1 if request.param == "even" else 5)).astype(int)
    site, price = random.integers(50, size=rows), random.normal(size=rows)
    score = random.normal(size=ADS)[ad] + random.normal(size=50)[site] / 2 + price / 2 - 2
    y = (random.logistic(size=rows) < score).astype(int)
    frame = pl.DataFrame({"ad_id": ad, "site_id": site, "price": price, "y": y})
    lines = [f"{2 * y - 1} |a a{a} |s s{s} |n price:{p:.6f}" for a, s, p, y in frame.iter_rows()]
    early, final = wabbit(lines[:ROWS], lines[ROWS:], is_logistic=True)
    seen, unseen = frame[:ROWS], frame[ROWS:]
    return seen, unseen, log_loss(early, seen["y"]), log_loss(final, unseen["y"])


def scores_of(model, frame):
    layout, theta = model.learner.layout, np.append(model.estimate.theta, 0)
    centres, factors, *_ = model.problem.coordinates.units
    scores = theta[0] + (frame["price"].to_numpy() - centres[1]) * factors[1] * theta[1]
    for column, known in layout.labels.items():
        keys = [layout.key(column, label) for label in frame[column].cast(pl.String)]
        scores += theta[layout.first_indicator :][[known.get(key, -1) for key in keys]]
    return scores


@pytest.mark.parametrize("is_live", [True, False], ids=["live", "replayed"])
@pytest.mark.slow
def test_log_loss_is_no_worse_than_vowpal_wabbits(clicks, is_live):
    seen, unseen, their_early, their_final = clicks
    if is_live:
        model = Published([Topic().send(seen).partitions[0].state])
    else:
        model, _ = fitting(seen)
    report = checked_report(model)
    # Theirs is from just before each update. So is our cost, where our scores are older.
    sums = model.sums if is_live else model.consensus.first_sums
    early = sums[COST] / sums[WEIGHT]
    final = log_loss(scores_of(model, unseen), unseen["y"])
    assert (report.optimizer, report.columns["ad_id"].kind) == ("adaptive", "hashed")
    assert early <= their_early
    assert final <= their_final
