"""A column whose categories lead the factor gives the fit that any other order would."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

from streamsgd.learning import second_order
from tests.support.streams import Topic, fit, generated, live


def shops(rows):
    """`aisle` leads until `shop` outnumbers it. Some rows have no shop."""
    random, frame = np.random.default_rng(1), generated("squared", rows).drop("zone")
    aisle, shop = random.integers(10, size=rows), random.integers(40, size=rows)
    shop[:1200] %= 5
    shop[::17] = -1
    names = {
        "aisle": [f"a{k}" for k in aisle],
        "shop": [f"s{k:02}" if k >= 0 else None for k in shop],
    }
    frame = frame.with_columns(pl.col("x0") + 1e6, pl.col("y") + np.sin(shop) + aisle / 5)
    columns = [np.ones(rows), *(frame[f"x{j}"].to_numpy() - 1e6 * (j == 0) for j in range(4))]
    columns += [aisle == k for k in range(1, 10)] + [shop == k for k in [*range(1, 40), -1]]
    return frame.with_columns(pl.DataFrame(names)), np.column_stack(columns)


@pytest.mark.parametrize("partitions", [1, 3])
def test_coefficients_and_errors_are_those_of_least_squares(partitions):
    frame, x = shops(6000)
    slopes, (squares,), *_ = np.linalg.lstsq(x, frame["y"].to_numpy())
    errors = np.sqrt(np.linalg.inv(x.T @ x).diagonal() * squares / (len(x) - x.shape[1]))
    names = [f"x{j}" for j in range(4)] + [f"aisle=a{k}" for k in range(1, 10)]
    names += [f"shop=s{k:02}" for k in range(1, 40)] + ["shop=(missing)"]
    topic = Topic(partitions=partitions).send(frame)
    assert {p.state.model.learner.optimizer.leader for p in topic.partitions} == {"shop"}
    for report in (topic.report(), fit(frame, partitions=partitions)):
        assert [report.coefficients[name] for name in names] == approx(slopes[1:], abs=1e-8)
        assert [report.standard_errors[name] for name in names] == approx(errors[1:], rel=1e-8)


def test_each_row_is_scored_by_least_squares_on_the_rows_before_it():
    frame, x = shops(3000)
    y, topic = frame["y"].to_numpy(), Topic(window=20).send(frame)
    errors = np.array([x[i] @ np.linalg.lstsq(x[:i], y[:i])[0] - y[i] for i in range(2980, 3000)])
    assert topic.partitions[0].state.model.scores.recent_costs() == approx(errors**2 / 2)


def test_a_new_category_is_scored_by_the_mean_of_the_others():
    row = pl.int_range(1501)
    shop = pl.when(row < 1500).then(row % 10).otherwise(10)
    frame = generated("squared", 1501).with_columns(
        y=pl.col("x1") + 2 * shop + (pl.col("zone") == "n"), shop="s" + shop.cast(pl.String)
    )
    scores = Topic(window=1).send(frame).partitions[0].state.model.scores
    assert scores.recent_costs() == approx([(20 - 9) ** 2 / 2])


def test_a_stream_of_two_classes_learns_what_it_would_with_no_leader(monkeypatch):
    frame, _ = shops(6000)
    frame = frame.with_columns((pl.col("y") + np.random.default_rng(2).logistic(0, 5, 6000)) > 52)
    led = live(frame, forgetting="never")
    monkeypatch.setattr(second_order, "_FEWEST_LEADING", 1000)
    assert led.theta == approx(live(frame, forgetting="never").theta, abs=0.005)
