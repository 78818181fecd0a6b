import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import check_estimator

from streamsgd.sklearn import Classifier, Regressor

rng = np.random.default_rng(0)
X = rng.normal(5, 2, (600, 12))
SCORE = (X - 5) @ rng.normal(0, 0.2, 12)
Y, LABELS = SCORE + rng.normal(size=600), np.where(rng.logistic(SCORE) > 0, "yes", "no")
WEIGHTS = rng.uniform(0.1, 3, 600)


@pytest.mark.parametrize("estimator", [Regressor(), Classifier()], ids=repr)
def test_an_estimator_passes_scikit_learn_s_checks(estimator):
    check_estimator(estimator, on_skip=None)


@pytest.mark.parametrize(
    ("ours", "theirs", "y"),
    [
        (Regressor(), LinearRegression(), Y),
        (
            Classifier(l2=0),
            LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10),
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
