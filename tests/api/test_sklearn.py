import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import check_estimator

from streamsgd import Model
from streamsgd.sklearn import Classifier, Regressor

rng = np.random.default_rng(0)
X = rng.normal(5, 2, (600, 12))
SCORE = (X - 5) @ rng.normal(0, 0.2, 12)
Y, LABELS = SCORE + rng.normal(size=600), np.where(rng.logistic(SCORE) > 0, "yes", "no")
WEIGHTS = rng.uniform(0.1, 3, 600)


@pytest.mark.parametrize("estimator", [Regressor(), Classifier()], ids=repr)
@pytest.mark.slow
def test_an_estimator_passes_scikit_learn_s_checks(estimator):
    check_estimator(estimator, on_skip=None)


@pytest.mark.parametrize(
    ("ours", "theirs", "y"),
    [
        (Regressor(), LinearRegression(), Y),
        (
            Classifier(l2=0),
            LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-10),
            LABELS,
        ),
    ],
    ids=["regressor", "classifier"],
)
def test_fit_reaches_the_weighted_batch_optimum(ours, theirs, y):
    ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, 1e-5)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, 1e-5)


@pytest.mark.parametrize(("kind", "y"), [(Regressor, Y), (Classifier, LABELS)])
def test_partial_fit_does_not_depend_on_the_batches(kind, y):
    whole, parts = kind(alpha=0.01).partial_fit(X, y), kind(alpha=0.01)
    for rows in np.array_split(np.arange(len(y)), 17):
        parts.partial_fit(X[rows], y[rows])
    np.testing.assert_array_equal(parts.coef_, whole.coef_)


def test_partial_fit_goes_on_from_fit():
    found = Regressor().fit(X[:300], Y[:300]).partial_fit(X[300:], Y[300:])
    np.testing.assert_allclose(found.coef_, LinearRegression().fit(X, Y).coef_, 1e-8)


def test_an_estimator_works_in_a_pipeline():
    pipeline = make_pipeline(PolynomialFeatures(2), Regressor()).fit(X[:, :2], X[:, 0] * X[:, 1])
    assert pipeline.predict([[3, 4]]) == pytest.approx([12])


@pytest.mark.slow
def test_without_scikit_learn_the_error_names_the_extra():
    code = "import sys; sys.modules['sklearn'] = None; import streamsgd.sklearn"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "streamsgd[sklearn]" in done.stderr


def test_a_later_batch_may_have_gaps_but_one_with_an_infinity_is_refused_whole():
    found, rough = Regressor().partial_fit(X, Y), X.copy()
    for value, column in ((np.inf, rough[:, 3]), (np.nan, y := Y.copy())):
        column[500], kept = value, column[500]
        with pytest.raises(ValueError, match=r"infinity|NaN"):
            found.partial_fit(rough, y)
        column[500] = kept
    rough[500, 3] = np.nan
    assert found.partial_fit(rough, Y).model_.report().rows_learned == 2 * len(Y)


def orders(count=400):
    """A data frame with a column of each type, and a target that follows from it exactly."""
    random = np.random.default_rng(1)
    store, zone, hours = random.integers(5, size=(3, count))
    frame = pd.DataFrame(
        {
            "y": random.normal(size=count),
            "store": pd.Categorical(store),
            "zone": np.array(list("abcde"))[zone],
            "wait": pd.to_timedelta(hours, "h"),
            "placed": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(count), "h"),
        }
    )
    return frame, 2 * frame["y"].to_numpy() + store % 2 + zone**2 + 3.6 * hours


def in_polars(frame):
    columns = {name: cells.to_numpy() for name, cells in frame.items()}
    columns |= {name: frame[name].astype(str).to_list() for name in ("store", "zone")}
    return pl.DataFrame(columns).cast({"store": pl.Categorical})


@pytest.mark.parametrize("form", [pd.DataFrame, in_polars])
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_a_data_frame_may_have_text_categories_times_and_durations(form, how):
    frame, y = orders()
    found = getattr(Regressor(), how)(form(frame), y)
    np.testing.assert_allclose(found.predict(form(frame.tail(9))), y[-9:], atol=1e-8)
    np.testing.assert_allclose(found.coef_, [2, 0, 0, 0.001, 0], atol=1e-9)


@pytest.mark.parametrize("form", [pd.DataFrame, in_polars])
def test_a_model_takes_a_category_of_integers_as_categories_and_a_timedelta_as_seconds(form):
    (frame, y), model = orders(), Model(target="minutes")
    model.learn_many(form(frame), y)
    assert model.report().coefficients["store=3"] == pytest.approx(1)
    assert model.predict_one(frame.iloc[7].to_dict()) == pytest.approx(y[7])


def sparse_rows(rows, width, each):
    random = np.random.default_rng(2)
    columns = (width * random.random(rows * each) ** 4).astype(int)
    cells = random.uniform(0.5, 2, rows * each), columns, np.arange(rows + 1) * each
    matrix = sparse.csr_array(cells, (rows, width))
    return matrix, matrix @ random.normal(size=width) + random.normal(0, 0.3, rows)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_what_a_sparse_matrix_lacks_is_zero(how):
    matrix, y = sparse_rows(1500, 150, 4)
    found, expected = getattr(Regressor(), how)(matrix, y), LinearRegression()
    expected.fit(matrix.toarray(), y)
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-7)
    np.testing.assert_allclose(found.predict(matrix.tocsc()), expected.predict(matrix), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_a_sparse_matrix_may_be_far_too_wide_to_fill_in(how):
    matrix, y = sparse_rows(11_000, 40_000, 5)
    found = getattr(Regressor(), how)(matrix[1000:], y[1000:])
    best = Ridge(0.09).fit(matrix[1000:], y[1000:])
    ours, theirs = (np.std(fit.predict(matrix[:1000]) - y[:1000]) for fit in (found, best))
    assert ours < 1.1 * theirs
    assert np.count_nonzero(found.coef_) > 10_000


@pytest.mark.parametrize("class_weight", ["balanced", {"yes": 5}])
def test_class_weights_are_scikit_learn_s(class_weight):
    labels = np.where(Y > 1, "yes", "no")
    theirs = LogisticRegression(
        alpha=0, solver="newton-cholesky", tol=1e-10, class_weight=class_weight
    )
    ours = Classifier(l2=0, class_weight=class_weight).fit(X, labels)
    np.testing.assert_allclose(ours.intercept_, theirs.fit(X, labels).intercept_, 1e-5)
