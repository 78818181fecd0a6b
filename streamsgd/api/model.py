"""`streamsgd.Model`. docs/python.md shows it in use."""

import base64
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson

from streamsgd.api import inputs
from streamsgd.api.stream import WEIGHT, LiveStream
from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.settings import Settings, validated
from streamsgd.errors import UsageError, quoted, suggestion
from streamsgd.formats.records import UnreadableError, flatten
from streamsgd.formats.table import Table
from streamsgd.join.options import JoinOptions
from streamsgd.model.export import Export, export_of, require_rows
from streamsgd.model.predictor import Predictor
from streamsgd.model.report import Report, report_of
from streamsgd.model.scorer import Predictions, RowScorer


class Model:
    """Learns rows in the order given, to the same bits as `streamsgd learn` on one partition.

    The settings are that command's options, such as `loss="poisson"` or `alpha=0.01`. One thread
    may use a model at a time.
    """

    def __init__(self, target: str = "y", **settings: Any) -> None:
        for name in settings.keys() - (
            Settings.model_fields.keys() - JoinOptions.model_fields.keys()
        ):
            hint = suggestion(name, Settings.model_fields)
            raise UsageError(f"There is no setting {quoted(name)}. {hint}")
        self._begin(Checkpoint.new(validated(Settings, settings | {"target": target})))

    def _begin(self, state: Checkpoint, origin: Export | None = None) -> None:
        self._stream = LiveStream(state)
        self._target, self._weight = state.settings.target, state.settings.weight
        self._origin = Predictor(origin) if origin else None  # answers until something is learned
        self._predictor: Predictor | None = None  # of the latest state, once it was needed
        self._width: int | None = None  # of the arrays that were learned

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """The model that `save`, `streamsgd export` or `-o` wrote. It can go on learning."""
        return cls.of(Export.load(Path(path)))

    @classmethod
    def from_topic(
        cls,
        topic: str,
        bootstrap_servers: str | None = None,
        name: str | None = None,
        kafka_config: str | PathLike[str] | None = None,
        schema_registry: str | None = None,
    ) -> Self:
        """A copy of the latest model of this input topic. What it learns is not written back."""
        from streamsgd.kafka.connection import Connection
        from streamsgd.store.following import latest_model
        from streamsgd.store.topics import Topics

        bootstrap_servers = bootstrap_servers or os.environ.get("STREAMSGD_BOOTSTRAP_SERVERS")
        config = None if kafka_config is None else Path(kafka_config)
        topics = Topics(Connection.load(bootstrap_servers, config), topic, name, schema_registry)
        return cls.of(export_of(require_rows(latest_model(topics))))

    @classmethod
    def of(cls, source: Export | Checkpoint) -> Self:
        """The model that goes on from an export, or from one partition's checkpoint."""
        model = cls.__new__(cls)
        if isinstance(source, Export):
            model._begin(source.checkpoint(), source)
        else:
            model._begin(source)
        return model

    def __getstate__(self) -> tuple[bytes, Export | None]:
        return self._stream.stored().to_bytes(), self._origin.export if self._origin else None

    def __setstate__(self, stored: tuple[bytes, Export | None]) -> None:
        self._begin(Checkpoint.from_bytes(stored[0]), stored[1])

    def learn_one(self, x: Mapping[Any, Any], y: Any = None, weight: float | None = None) -> None:
        """Learn a row. Without `y`, the target is one of its fields."""
        if weight is None and self._stream.learn_if_plain(x, y):
            self._predictor = None
            return
        record = x.copy() if type(x) is dict else inputs.record_of(x)
        try:
            if y is not None:
                record[self._target] = y
            elif self._target not in record and self._target not in (fields := flatten(record)):
                raise self._no_target(fields)
            if weight is not None or self._weight == WEIGHT:
                record[self._weighing()] = 1.0 if weight is None else weight
            self._origin = self._predictor = None
            self._stream.learn_one(record)
        except UnreadableError as error:
            raise inputs.unusable(error) from None

    def learn_many(self, X: Any, y: Any = None, weight: Any = None) -> None:
        """Learn rows, one update each. Without `y`, the target is one of the columns."""
        apart: inputs.Apart = {} if y is None else {self._target: ("y", y)}
        if weight is not None or self._weight == WEIGHT:
            apart[self._weighing()] = "weight", weight
        self._origin = self._predictor = None
        self._declare_categories(inputs.categories_of(X))
        X = np.array(X) if inputs.is_array(X) and not apart else X  # its table may be kept
        for table in self._tables(X, apart):
            if table.rows and self._target not in table.names and not isinstance(X, list):
                raise self._no_target(filter(None, table.names))
            self._stream.learn_table(table)
        if inputs.is_array(X):
            self._width = np.shape(X)[1]

    def predict_one(self, x: Mapping[Any, Any], impute: bool = False) -> Any:
        """In the target's units; for logistic loss, the probability of the positive class.

        With more than two classes, it is a dict with the probability of each.
        A feature that every learned row had is required, unless `impute` is true.
        """
        if not self._origin and not math.isnan(value := self._stream.predict_if_plain(x)):
            return value
        scorer = self._origin or self._stream.scorer()
        found = scorer.predict_records([x], impute)
        return found.by_class()[0] if found.classes else found.values.item(0)

    def predict_many(self, X: Any, impute: bool = False) -> Floats:
        """What `predict_one` gives for each row; or a column for each of many `classes`."""
        return self._predictions(self._origin or self._stream.scorer(), X, impute).values

    def predictions(self, X: Any, impute: bool = False) -> Predictions:
        """The predictions as `values`, with their `scores` and `intervals()`."""
        return self._predictions(self.predictor(), X, impute)

    def explain(self, X: Any, impute: bool = False) -> Any:
        """By name, the parts that add up to a score: a dict for one row, and a list for many."""
        if isinstance(X, Mapping) or inputs.is_series(X):
            return self.predictions([inputs.record_of(X)], impute).explanations()[0]
        return self.predictions(X, impute).explanations()

    def report(self) -> Report:
        """What `streamsgd show --json` prints, as an object."""
        return report_of(self._stream.published())

    @property
    def classes(self) -> tuple[str, ...]:
        """Of two, the negative and the positive; of more, as in `predict_many`'s columns."""
        if many := (self._origin or self._stream.scorer()).classes:
            return many
        plan = self._stream.state.features.plan or self._stream.published().plan
        return plan.labels or ()

    @property
    def settings(self) -> Settings:
        return self._stream.state.settings

    @property
    def rejections(self) -> list[str]:
        """Why the latest rejected rows were. A provisional model has rejected none for good."""
        return self._stream.rejections()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the JSON file that `load` and `streamsgd predict` read."""
        model = self._stream.published()
        export = self._origin.export if self._origin else export_of(model)
        if model.is_provisional or not self._origin:  # with the rows that it keeps to go on from
            export.state = base64.b64encode(self._stream.stored().to_bytes()).decode()
        export.save(Path(path))

    def predictor(self) -> Predictor:
        """The model as it is now. Later learning leaves it alone, and threads may share it."""
        self._predictor = self._origin or self._predictor
        if not self._predictor:
            self._predictor = Predictor(export_of(self._stream.published(), with_state=False))
        return self._predictor

    def _no_target(self, names: Iterable[str]) -> UsageError:
        hint = suggestion(self._target, names)
        return UsageError(f"Give y, or the target {quoted(self._target)} among the fields. {hint}")

    def _declare_categories(self, names: list[str]) -> None:
        """As `categorical` would have, for the columns that have no role yet."""
        if not names:
            return
        state = self._stream.state
        settings, roles = state.settings, state.features.roles if state.features.plan else {}
        known = {self._target, self._weight, *roles}
        if new := [name for name in names if name not in known and not settings.types(name)]:
            categorical = (*settings.categorical, *new)
            state.settings = settings.model_copy(update={"categorical": categorical})
            self._stream = LiveStream(state)

    def _weighing(self) -> str:
        """The name of the weight, which the model has from now on."""
        if self._weight is None:
            self._stream.start_weighing()
            self._weight = WEIGHT
        return self._weight

    def _predictions(self, scorer: RowScorer, X: Any, impute: bool) -> Predictions:
        if inputs.are_records(X):
            return scorer.predict_records(X, impute)
        return scorer.predict_table(next(self._tables(X, {})), impute)

    def _tables(self, X: Any, apart: inputs.Apart) -> Iterator[Table]:
        if not inputs.is_array(X):
            return iter([inputs.named_table(X, apart)])
        matrix = inputs.matrix_of(X)
        return inputs.tables_of_matrix(self._names(matrix.shape[1]), matrix, apart)

    def _names(self, width: int) -> list[str]:
        """An array's columns are the `features`, or else named as in a file with no header."""
        state = self._stream.state
        names = list(state.settings.features) or [f"c{n}" for n in range(1, width + 1)]
        if self._width not in (None, width):
            raise UsageError(f"X has {width} columns, and the model has learned {self._width}.")
        plan, held = state.features.plan, state.features.held.values
        known = plan.roles if plan else orjson.loads(held[0] or b"{}") if held else {}
        if len(names) != width or (known and known.keys().isdisjoint(names)):
            raise UsageError(
                f"An array of {width} columns doesn't tell which of the model's features each "
                "is. Give a data frame, or name the array's columns with `features`."
            )
        return names
