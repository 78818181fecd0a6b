"""Estimators for scikit-learn. `fit` replays to convergence, and `partial_fit` is a live stream."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import polars as pl

from streamsgd.api.inputs import columns_of_matrix
from streamsgd.api.model import Model
from streamsgd.api.stream import WEIGHT
from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.settings import Settings, validated
from streamsgd.features.plan import Plan, Role
from streamsgd.model.export import export_of
from streamsgd.model.scorer import Predictions
from streamsgd.services.fit import Fitting
from streamsgd_producer.dataset import Dataset, Schedule

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import check_array, check_random_state
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "streamsgd.sklearn needs scikit-learn 1.6 or later: pip install 'streamsgd[sklearn]'"
    ) from error

_OF_THE_REPLAY = ("max_epochs", "shuffle", "random_state")
_EPOCH_ROWS = 100_000  # an epoch's end costs as much as thousands of narrow rows
_CHECKS = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


@dataclass(kw_only=True, eq=False, repr=False)
class _Estimator(BaseEstimator):  # type: ignore[misc]
    optimizer: str | None = None
    alpha: float | None = None
    schedule: str = "constant"
    average: bool = False
    l1: float = 0.0
    l2: float | None = None
    standardize: bool = True
    epsilon: float | None = None
    max_epochs: int | None = None
    shuffle: str = "once"
    random_state: Any = 0
    model_: Model = field(init=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _settings(self, **given: Any) -> Settings:
        params = {n: v for n, v in self.get_params().items() if n not in _OF_THE_REPLAY}
        # The learner orders numbers by name. Padded, that is the array's order, and needs no copy.
        digits = len(str(self.n_features_in_ - 1))
        names = [f"x{j:0{digits}}" for j in range(self.n_features_in_)]
        fixed = {"target": "y", "loss": "logistic", "features": names}
        return validated(Settings, fixed | params | given)

    def _replay(self, X: Floats, y: Floats, sample_weight: Any) -> Self:
        weight = _weights(sample_weight, len(y))
        settings = self._settings(weight=None if weight is None else WEIGHT)
        columns = [*columns_of_matrix(settings.features, X), pl.Series("y", y)]
        frame = pl.DataFrame(columns).fill_nan(None)
        if weight is not None:
            if not weight.any():
                raise ValueError("Every sample weight is zero, so there is nothing to learn.")
            frame = frame.with_columns(pl.Series(WEIGHT, weight)).filter(weight > 0)
            if (weight % 1 == 0).all():  # they count rows, so the ridge must not grow with them
                settings = self._settings(
                    weight=WEIGHT, l2=settings.penalty(settings.loss or "squared").l2
                )
        seed = self.random_state
        seed = seed if isinstance(seed, int) else check_random_state(seed).randint(2**31 - 1)
        order = {"max_epochs": self.max_epochs, "shuffle": self.shuffle, "seed": seed}
        with Dataset([frame]) as dataset:
            if weight is not None:
                _scale_by_weight(dataset, frame)
            for epoch in Fitting(dataset, settings, validated(Schedule, order)):
                model = epoch
        if model.verdict.name != "converged":
            message = f"The verdict is {model.verdict.name}. {model.verdict.advice}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        self.model_, self.n_iter_ = Model.of(export_of(model)), model.epochs[-1].epoch
        return self

    def _learned_at_once(self, X: Any, y: Any, sample_weight: Any) -> bool:
        """Validation costs more than learning, so plain arrays of finite numbers go without."""
        is_plain = type(X) is type(y) is np.ndarray and X.dtype == float and y.dtype.kind in "fiu"
        if not (is_plain and hasattr(self, "model_")) or hasattr(self, "feature_names_in_"):
            return False
        fits = X.shape == (*y.shape, self.n_features_in_) and y.ndim == 1 and y.size
        if not (fits and math.isfinite(np.einsum("ij->", X) + y.sum())):
            return False
        self._stream(X, self._target(y), sample_weight)
        return True

    def _target(self, y: Any) -> Floats:
        raise NotImplementedError

    def _stream(self, X: Floats, y: Floats, sample_weight: Any) -> Self:
        if not hasattr(self, "model_"):  # the plan is known, so no rows are held for one
            settings = self._settings(epoch_size=_EPOCH_ROWS)
            roles = dict.fromkeys(settings.features, Role(kind="number"))
            labels = ("0", "1") if isinstance(self, Classifier) else None
            plan = Plan(loss=settings.loss or "squared", labels=labels, roles=roles)
            self.model_ = Model.of(Checkpoint.new(settings, plan=plan))
        self.model_.learn_many(X, y, _weights(sample_weight, len(y)))
        return self

    def _predictions(self, X: Any) -> Predictions:
        check_is_fitted(self)
        return self.model_.predictions(validate_data(self, X, reset=False, **_CHECKS), impute=True)

    def _line(self) -> Floats:
        """The intercept, and then each feature's coefficient."""
        check_is_fitted(self)
        export, names = self.model_.predictor().export, self.model_.settings.features
        slopes = {name: number.coefficient for name, number in export.numbers.items()}
        return np.array([export.intercept, *(slopes.get(name, 0.0) for name in names)])


@dataclass(eq=False, repr=False)
class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Linear regression under any loss but logistic. The parameters are `streamsgd fit`'s.

    So `alpha` is the learning rate of plain SGD, and the penalties are `l1` and `l2`.
    """

    loss: str = "squared"
    quantile: float | None = field(default=None, kw_only=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, y_numeric=True, **_CHECKS)
        return self._replay(X, self._target(y), sample_weight)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if self._learned_at_once(X, y, sample_weight):
            return self
        is_first = not hasattr(self, "model_")
        X, y = validate_data(self, X, y, reset=is_first, y_numeric=True, **_CHECKS)
        return self._stream(X, self._target(y), sample_weight)

    def predict(self, X: Any) -> Floats:
        return self._predictions(X).values

    @property
    def coef_(self) -> Floats:
        return self._line()[1:]

    @property
    def intercept_(self) -> float:
        return float(self._line()[0])

    def _target(self, y: Any) -> Floats:
        if self.loss == "logistic":
            raise ValueError("For logistic loss, use streamsgd.sklearn.Classifier.")
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError("Poisson loss needs counts, and y has a negative value.")
        return np.asarray(y, float)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Logistic regression for two classes. The parameters are as for `Regressor`."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, **_CHECKS)
        self.classes_ = _two_classes(y)
        return self._replay(X, self._target(y), sample_weight)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """The first call needs `classes`, unless both are in its `y`."""
        is_first = not hasattr(self, "model_")
        if not (is_first or classes is None or np.array_equal(np.unique(classes), self.classes_)):
            raise ValueError(f"classes={classes!r} is not the same as before: {self.classes_!r}.")
        if self._learned_at_once(X, y, sample_weight):
            return self
        X, y = validate_data(self, X, y, reset=is_first, **_CHECKS)
        if is_first:
            self.classes_ = _two_classes(y if classes is None else classes)
        return self._stream(X, self._target(y), sample_weight)

    def decision_function(self, X: Any) -> Floats:
        return self._predictions(X).scores

    def predict_proba(self, X: Any) -> Floats:
        chances = self._predictions(X).values
        return np.column_stack((1 - chances, chances))

    def predict(self, X: Any) -> Any:
        is_positive = self.decision_function(X) > 0
        return self.classes_[is_positive.astype(int)]

    @property
    def coef_(self) -> Floats:
        return self._line()[None, 1:]

    @property
    def intercept_(self) -> Floats:
        return self._line()[:1]

    def _target(self, y: Any) -> Floats:
        is_positive = y == self.classes_[1]
        if not (is_positive | (y == self.classes_[0])).all():
            raise ValueError(f"y has a label that is not in classes_, {self.classes_!r}.")
        return np.asarray(is_positive, float)


def _two_classes(y: Any) -> Any:
    check_classification_targets(y)
    if (kind := type_of_target(y, input_name="y")) != "binary":
        raise ValueError(f"Only binary classification is supported. The target is {kind}.")
    if len(classes := np.unique(y)) < 2:
        raise ValueError(
            "There is only one class. Give two, or name both in partial_fit's classes."
        )
    return classes


def _weights(sample_weight: Any, rows: int) -> Floats | None:
    if sample_weight is None:
        return None
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weight: Floats = check_array(
        given, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weight.shape != (rows,) or weight.min() < 0:
        raise ValueError(f"sample_weight must be {rows:,} numbers, and none may be negative.")
    return weight


def _scale_by_weight(dataset: Dataset, frame: pl.DataFrame) -> None:
    """To scikit-learn a weight of 2 is a row twice over. Penalties see that only in the scaling."""
    weights = frame[WEIGHT].to_numpy()
    for name, column in dataset.columns.items():
        if column.deviation > 0:
            values = frame[name].to_numpy()
            values, weight = values[values == values], weights[values == values]
            column.mean, total = float(np.average(values, weights=weight)), weight.sum()
            squares = (weight * np.square(values - column.mean)).sum()
            column.deviation = math.sqrt(squares / max(total - 1, total / 2))
