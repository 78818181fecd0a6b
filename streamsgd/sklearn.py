"""Estimators for scikit-learn. `fit` replays to convergence, and `partial_fit` is a live stream."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import polars as pl

from streamsgd.api import inputs
from streamsgd.api.model import Model
from streamsgd.api.stream import WEIGHT
from streamsgd.compiled import Floats, Ints
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.settings import Settings, validated
from streamsgd.features.plan import Plan, Role
from streamsgd.features.profile import MOST_CLASSES
from streamsgd.formats.table import Table
from streamsgd.model.export import export_of
from streamsgd.model.scorer import Predictions
from streamsgd.services.fit import Fitting
from streamsgd_producer.dataset import Dataset, Schedule

try:
    from scipy.sparse import csr_array, issparse
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import assert_all_finite, check_array, check_random_state
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data
except ImportError as error:
    raise ImportError(
        "streamsgd.sklearn needs scikit-learn 1.6 or later: pip install 'streamsgd[sklearn]'"
    ) from error

_NO_SETTINGS = ("max_epochs", "shuffle", "random_state", "class_weight")
_EPOCH_ROWS = 100_000  # an epoch's end costs as much as thousands of narrow rows
_CHECKS = {"dtype": np.float64, "ensure_all_finite": "allow-nan", "accept_sparse": "csr"}
_NARROW = 128  # so few columns of a sparse matrix are as quickly learned with their zeros
_COMMON = 0.1  # and so is a column that this share of the rows has
_NOT_SEEN = 1e-16  # the probability of a class that no row has had yet
_ROW = "(row)"  # leads from a shuffled frame to the sparse matrix


@dataclass(kw_only=True, eq=False, repr=False)
class _Estimator(BaseEstimator):  # type: ignore[misc]
    terms: str | None = None
    timezone: str | None = None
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
    _is_mixed: bool = field(init=False, default=False)  # whether any column holds no numbers
    _dense: Ints | None = field(init=False, default=None)  # of a wide sparse matrix's columns

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _validated(self, X: Any, y: Any, is_first: bool, **checks: Any) -> tuple[Any, Any]:
        """The first rows also decide how all later ones are read."""
        if is_first:
            self._is_mixed = inputs.is_frame(X) and not all(map(inputs.is_numeric, X.dtypes))
        if self._is_mixed:
            validate_data(self, X, y, reset=is_first, skip_check_array=True)
            _, y = check_X_y(np.zeros((len(X), 1)), y, **checks)
        else:
            X, y = validate_data(self, X, y, reset=is_first, **checks, **_CHECKS)
        if is_first:
            self._dense = _common_columns(X) if issparse(X) and X.shape[1] > _NARROW else None
        return X, y

    def _names(self, columns: Iterable[int] | None = None) -> list[str]:
        columns = range(self.n_features_in_) if columns is None else columns
        if hasattr(self, "feature_names_in_"):
            return [self.feature_names_in_[j] for j in columns]
        # The learner orders numbers by name. Padded, that is the array's order, and needs no copy.
        digits = len(str(self.n_features_in_ - 1))
        return [f"x{j:0{digits}}" for j in columns]

    def _settings(self, X: Any, **given: Any) -> Settings:
        params = {n: v for n, v in self.get_params().items() if n not in _NO_SETTINGS}
        names = numbers = self._names(self._dense)
        fixed: dict[str, Any] = {"target": "(y)" if "y" in names else "y", "loss": "logistic"}
        if self._is_mixed:
            types = dict(zip(names, X.dtypes, strict=True))
            numbers = [name for name in names if inputs.is_numeric(types[name])]
            fixed["categorical"] = [name for name in names if inputs.is_category(types[name])]
        if self._dense is not None:
            fixed |= {"sparse": True, "ignore": [_ROW]}
        elif not hasattr(self, "feature_names_in_") and not self._is_mixed:
            fixed["features"] = names
        elif not self.terms:  # which may find times and ids among the numbers
            fixed |= {"numeric": numbers, "features": () if self._is_mixed else names}
        return validated(Settings, fixed | params | given)

    def _rows(self, X: Any) -> Any:
        """Validated rows, in a form that a model takes."""
        if self._is_mixed:
            columns = inputs.renamed_columns(self._names(), X)
            for column in (column for column in columns if column.dtype.is_float()):
                assert_all_finite(column.to_numpy(), allow_nan=True, input_name="X")
            return pl.DataFrame(columns)
        if self._dense is not None:
            return inputs.SparseRows(csr_array(X), self._dense, self._names)
        X = X.toarray() if issparse(X) else X
        return self._frame(X) if self.terms and hasattr(self, "feature_names_in_") else X

    def _frame(self, rows: Any) -> pl.DataFrame:
        if isinstance(rows, inputs.SparseRows):
            return rows.frame().with_columns(pl.Series(_ROW, np.arange(len(rows))))
        if isinstance(rows, pl.DataFrame):
            return rows
        return pl.DataFrame(inputs.columns_of_matrix(self._names(), rows))

    def _replay(self, X: Any, y: Any, sample_weight: Any) -> Self:
        target, weight, rows = self._target(y), self._weights(y, sample_weight), self._rows(X)
        settings = self._settings(X, weight=None if weight is None else WEIGHT)
        frame = self._frame(rows).with_columns(pl.Series(settings.target, target)).fill_nan(None)

        def table_of(part: pl.DataFrame) -> Table:
            if not isinstance(rows, inputs.SparseRows):
                return Table.of(part)
            return rows.completed(Table.of(part), part[_ROW].to_numpy())

        if weight is not None:
            if not weight.any():
                raise ValueError("Every sample weight is zero, so there is nothing to learn.")
            frame = frame.with_columns(pl.Series(WEIGHT, weight)).filter(weight > 0)
            if (weight % 1 == 0).all():  # they count rows, so the ridge must not grow with them
                l2 = settings.penalty(settings.loss or "squared").l2
                settings = self._settings(X, weight=WEIGHT, l2=l2)
        seed = self.random_state
        seed = seed if isinstance(seed, int) else check_random_state(seed).randint(2**31 - 1)
        order = {"max_epochs": self.max_epochs, "shuffle": self.shuffle, "seed": seed}
        with Dataset([frame]) as dataset:
            if len(getattr(self, "classes_", ())) > 2:  # so that no rare one is taken for a stray
                dataset.columns[settings.target].common = None
            if weight is not None:
                _scale_by_weight(dataset, frame)
            for epoch in Fitting(dataset, settings, validated(Schedule, order), table_of):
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
        if self._is_mixed or self._dense is not None:
            return False
        fits = X.shape == (*y.shape, self.n_features_in_) and y.ndim == 1 and y.size
        if not (fits and math.isfinite(np.einsum("ij->", X) + y.sum())):
            return False
        self._stream(X, y, sample_weight)
        return True

    def _target(self, y: Any) -> Floats:
        raise NotImplementedError

    def _weights(self, y: Any, sample_weight: Any) -> Floats | None:
        if sample_weight is None:
            return None
        given = np.full(len(y), sample_weight) if np.isscalar(sample_weight) else sample_weight
        weight: Floats = check_array(
            given, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
        )
        if weight.shape != y.shape or weight.min() < 0:
            raise ValueError(f"sample_weight must be {len(y):,} numbers, and none may be negative.")
        return weight

    def _stream(self, X: Any, y: Any, sample_weight: Any) -> Self:
        target, weight = self._target(y), self._weights(y, sample_weight)
        if not hasattr(self, "model_"):
            settings = self._settings(X, epoch_size=_EPOCH_ROWS)
            roles = dict.fromkeys(self._names(self._dense), Role(kind="number"))
            classes = len(getattr(self, "classes_", ()))
            labels, loss = ("0", "1") if classes == 2 else None, settings.loss or "squared"
            plan = Plan(loss=loss, labels=labels, has_many_classes=classes > 2, roles=roles)
            is_known = not (self._is_mixed or self.terms)  # so that no rows are held for a plan
            self.model_ = Model.of(Checkpoint.new(settings, plan=plan if is_known else None))
        self.model_.learn_many(self._rows(X), target, weight)
        return self

    def _predictions(self, X: Any) -> Predictions:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, skip_check_array=self._is_mixed, **_CHECKS)
        return self.model_.predictions(self._rows(X), impute=True)

    def _line(self, label: str | None = None) -> Floats:
        """The intercept, and then each feature's slope, which is 0 unless it is a number."""
        check_is_fitted(self)
        export, names = self.model_.predictor().export, self._names()
        export = (export.classes or {}).get(label or "", export)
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
        return self._replay(*self._validated(X, y, True, y_numeric=True), sample_weight)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if self._learned_at_once(X, y, sample_weight):
            return self
        is_first = not hasattr(self, "model_")
        return self._stream(*self._validated(X, y, is_first, y_numeric=True), sample_weight)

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


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Logistic regression, for any number of classes. The parameters are as for `Regressor`."""

    class_weight: Any = None  # by class, or "balanced"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._validated(X, y, True)
        self.classes_ = _classes_of(y)
        return self._replay(X, y, sample_weight)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """The first call needs `classes`, unless all are in its `y`."""
        is_first = not hasattr(self, "model_")
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all the rows, and partial_fit has only some. Give "
                "each class's weight, as from sklearn.utils.compute_class_weight."
            )
        if not (is_first or classes is None or np.array_equal(np.unique(classes), self.classes_)):
            raise ValueError(f"classes={classes!r} is not the same as before: {self.classes_!r}.")
        if self._learned_at_once(X, y, sample_weight):
            return self
        X, y = self._validated(X, y, is_first)
        if is_first:
            self.classes_ = _classes_of(y if classes is None else classes)
        return self._stream(X, y, sample_weight)

    def decision_function(self, X: Any) -> Floats:
        check_is_fitted(self)
        is_binary = len(self.classes_) == 2
        return self._predictions(X).scores if is_binary else np.log(self.predict_proba(X))

    def predict_proba(self, X: Any) -> Floats:
        found = self._predictions(X)
        known = found.values if found.classes else np.column_stack((1 - found.values, found.values))
        if len(self.classes_) == 2:
            return known
        chances = np.full((len(known), len(self.classes_)), _NOT_SEEN)
        chances[:, [int(label) for label in self.model_.predictor().export.labels or ()]] = known
        return chances

    def predict(self, X: Any) -> Any:
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(axis=1) if scores.ndim > 1 else (scores > 0).astype(int)]

    @property
    def coef_(self) -> Floats:
        return self._lines()[:, 1:]

    @property
    def intercept_(self) -> Floats:
        return self._lines()[:, 0]

    def _lines(self) -> Floats:
        check_is_fitted(self)
        count = len(self.classes_)
        return np.array([self._line(str(k)) for k in range(count if count > 2 else 1)])

    def _target(self, y: Any) -> Floats:
        """The place of each row's class."""
        if not np.isin(y, self.classes_).all():
            raise ValueError(f"y has a label that is not in classes_, {self.classes_!r}.")
        return np.asarray(self.classes_.searchsorted(y), float)

    def _weights(self, y: Any, sample_weight: Any) -> Floats | None:
        weight = super()._weights(y, sample_weight)
        if self.class_weight is None:
            return weight
        places = self.classes_.searchsorted(y)
        if self.class_weight == "balanced":
            totals = np.bincount(places, weight, len(self.classes_))
            of_classes = totals.mean() / np.where(totals > 0, totals, np.inf)
        else:
            of_classes = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
        return super()._weights(y, of_classes[places] * (1.0 if weight is None else weight))


def _classes_of(y: Any) -> Any:
    check_classification_targets(y)
    if len(classes := np.unique(y)) > MOST_CLASSES:
        raise ValueError(f"y has {len(classes):,} classes, and the limit is {MOST_CLASSES}.")
    if len(classes) < 2:
        raise ValueError("There is only one class. Give two, or name all in partial_fit's classes.")
    return classes


def _common_columns(X: Any) -> Ints:
    """Of a sparse matrix; at least one."""
    counts = np.bincount(X.indices, minlength=X.shape[1])
    return np.union1d(np.flatnonzero(counts >= _COMMON * X.shape[0]), counts.argmax())


def _scale_by_weight(dataset: Dataset, frame: pl.DataFrame) -> None:
    """To scikit-learn a weight of 2 is a row twice over. Penalties see that only in the scaling."""
    weights = frame[WEIGHT].to_numpy()
    for name, column in dataset.columns.items():
        if column.deviation > 0 and frame[name].dtype.is_numeric():
            values = frame[name].to_numpy()
            values, weight = values[values == values], weights[values == values]
            column.mean, total = float(np.average(values, weights=weight)), weight.sum()
            squares = (weight * np.square(values - column.mean)).sum()
            column.deviation = math.sqrt(squares / max(total - 1, total / 2))
