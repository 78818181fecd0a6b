"""`streamsgd.Model`. docs/python.md shows it in use."""

import base64
import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
import polars as pl

from streamsgd.api import inputs
from streamsgd.api.block import Block
from streamsgd.api.line import Line
from streamsgd.api.stream import WEIGHT, LiveStream
from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.settings import Settings, validated
from streamsgd.errors import UsageError, quoted, suggestion
from streamsgd.formats.table import Table
from streamsgd.model.export import Export, export_of, require_rows
from streamsgd.model.predictor import Predictions, Predictor
from streamsgd.model.published import Published
from streamsgd.model.report import Report, report_of

_MOST_PREVIEWED_ROWS = 250


class Model:
    """Learns rows in the order given, to the same bits as `streamsgd learn` on one partition.

    The settings are that command's options, such as `loss="poisson"` or `alpha=0.01`. One thread
    may use a model at a time.
    """

    def __init__(self, target: str = "y", **settings: Any) -> None:
        for name in settings.keys() - Settings.model_fields.keys():
            hint = suggestion(name, Settings.model_fields)
            raise UsageError(f"There is no setting {quoted(name)}. {hint}")
        self._begin(Checkpoint.new(validated(Settings, settings | {"target": target})))

    def _begin(self, state: Checkpoint, origin: Export | None = None) -> None:
        self._stream = LiveStream(state)
        self._target, self._weight = state.settings.target, state.settings.weight
        self._origin = Predictor(origin) if origin else None  # answers until something is learned
        self._predictor: Predictor | None = None  # of the latest state, once it was needed
        self._line: Line | None = None  # likewise, for single rows
        self._width: int | None = None  # of the arrays that were learned
        self._is_provisional = state.features.plan is None
        # Until there is a plan, single predictions come from a copy that goes by a guess of it.
        self._preview: LiveStream | None = None
        self._preview_rows_left = 0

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
        return self._stream.state.to_bytes(), self._origin.export if self._origin else None

    def __setstate__(self, stored: tuple[bytes, Export | None]) -> None:
        self._begin(Checkpoint.from_bytes(stored[0]), stored[1])

    def learn_one(self, x: Mapping[Any, Any], y: Any = None, weight: float | None = None) -> None:
        """Learn a row. Without `y`, the target is one of its fields."""
        if type(x) is not dict:
            x = inputs.record_of(x)
        if y is None:
            y = self._target_in(x)
        if weight is None:
            weight = 1.0 if self._weight is None else self._weight_in(x)
        elif self._weight is None:
            self._start_weighing()
        self._origin = self._predictor = self._line = None
        self._stream.learn_one(x, y, weight)
        if self._preview:
            self._preview.learn_one(x, y, weight)
            self._preview_rows_left -= 1
            self._preview = self._preview if self._preview_rows_left > 0 else None

    def learn_many(self, X: Any, y: Any = None, weight: Any = None) -> None:
        """Learn rows, one update each. Without `y`, the target is one of the columns."""
        if weight is not None and self._weight is None:
            self._start_weighing()
        named = inputs.named_frame(X)
        matrix = None if named else inputs.matrix_of(X)
        self._origin = self._predictor = self._line = self._preview = None
        if matrix is not None and (block := self._block(matrix, y, weight)):
            self._stream.learn_block(block)
            self._width = matrix.shape[1]
            return
        frame, rows = named or self._frame(matrix)
        columns = {column.name: column for column in frame}
        if y is not None:
            columns[self._target] = inputs.column_of(self._target, y, rows, "y")
        elif rows and self._target not in columns and not isinstance(X, list):
            raise self._no_target(columns)
        if self._weight and (weight is not None or self._weight == WEIGHT):
            weight = np.ones(rows) if weight is None else weight
            columns[self._weight] = inputs.column_of(self._weight, weight, rows, "weight")
        self._stream.learn_frame(pl.DataFrame(list(columns.values())), rows)
        self._width = self._width if matrix is None else matrix.shape[1]

    def learn_if_complete(self, X: np.ndarray, y: np.ndarray, weight: Floats | None) -> bool:
        """Learn arrays if the model knows their columns, and no value is missing or unfit.

        Otherwise it learns nothing. So a caller with stricter checks needs them only after that.
        """
        if weight is not None and self._weight is None:
            return False
        block = self._block(X, y, weight)
        if block is None or not self._stream.learn_if_complete(block):
            return False
        self._origin = self._predictor = self._line = self._preview = None
        self._width = X.shape[1]
        return True

    def predict_one(self, x: Mapping[Any, Any], impute: bool = False) -> float:
        """In the target's units; for logistic loss, the probability of the positive class.

        A feature that every learned row had is required, unless `impute` is true.
        """
        line = self._line
        if line is None and not self._origin:
            line = self._line = (self._previewed() if self._is_provisional else self._stream).line()
        if line is not None and (value := line.predict(x, impute)) is not None:
            return value
        return float(self.predictor().predict_records([x], impute).values[0])

    def predict_many(self, X: Any, impute: bool = False) -> Floats:
        """What `predict_one` gives for each row."""
        return self.predictions(X, impute).values

    def predictions(self, X: Any, impute: bool = False) -> Predictions:
        """The predictions as `values`, with their `scores` and `intervals()`."""
        if isinstance(X, list) and X and isinstance(X[0], Mapping):
            return self.predictor().predict_records(X, impute)
        table = Table(*inputs.named_frame(X) or self._frame(inputs.matrix_of(X)))
        return self.predictor().predict_table(table, impute)

    def report(self) -> Report:
        """What `streamsgd show --json` prints, as an object."""
        return report_of(self._stream.published())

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
        if model.is_provisional:  # with the rows that are held, so that the plan stays open
            export.state = base64.b64encode(self._stream.state.to_bytes()).decode()
        export.save(Path(path))

    def predictor(self) -> Predictor:
        """The model as it is now. Later learning leaves it alone, and threads may share it."""
        self._predictor = self._origin or self._predictor
        if not self._predictor:
            self._predictor = Predictor(export_of(self._stream.published(), with_state=False))
        return self._predictor

    def _previewed(self) -> LiveStream:
        """Guessing anew for each row would cost as much as learning all that are held."""
        if self._preview is None or self._stream.has_plan:
            state = self._stream.state
            if state.features.plan:
                self._is_provisional, self._preview = False, None
                return self._stream
            self._preview = LiveStream(Published([state]).checkpoints[0], warns=False)
            self._preview_rows_left = min(
                len(state.features.held.values) // 2, _MOST_PREVIEWED_ROWS
            )
        return self._preview

    def _target_in(self, x: Mapping[Any, Any]) -> Any:
        if self._target in x:
            return x[self._target]
        if self._target not in (fields := inputs.fields_of(x)):
            raise self._no_target(fields)
        return fields[self._target]

    def _no_target(self, names: Mapping[str, Any]) -> UsageError:
        hint = suggestion(self._target, names)
        return UsageError(f"Give y, or the target {quoted(self._target)} among the fields. {hint}")

    def _weight_in(self, x: Mapping[Any, Any]) -> Any:
        if self._weight == WEIGHT:
            return 1.0
        return x[self._weight] if self._weight in x else inputs.fields_of(x).get(self._weight or "")

    def _start_weighing(self) -> None:
        self._stream.start_weighing()
        self._weight, self._preview = WEIGHT, None

    def _names(self, width: int) -> list[str]:
        """An array's columns are the `features`, or else named as in a file with no header."""
        state = self._stream.state
        names = list(state.settings.features) or [f"c{n}" for n in range(1, width + 1)]
        if self._width not in (None, width):
            raise UsageError(f"X has {width} columns, and the model has learned {self._width}.")
        held = state.features.held.values[0] if state.features.held.values else None
        known = set(
            state.features.plan.roles if state.features.plan else orjson.loads(held or b"{}")
        )
        if len(names) != width or (known and not known & set(names)):
            raise UsageError(
                f"An array of {width} columns doesn't tell which of the model's features each "
                "is. Give a data frame, or name the array's columns with `features`."
            )
        return names

    def _frame(self, matrix: Any) -> tuple[pl.DataFrame, int]:
        return inputs.frame_of_matrix(self._names(matrix.shape[1]), matrix), len(matrix)

    def _block(self, matrix: np.ndarray, y: Any, weight: Any) -> Block | None:
        """An array of just the numbers that the model knows, which needs no table."""
        state, rows = self._stream.state, len(matrix)
        if not (state.features.plan and state.model.learner) or (
            weight is None and self._weight not in (None, WEIGHT)
        ):
            return None
        target, weights = np.asarray(y), np.ones(rows) if weight is None else np.asarray(weight)
        is_numeric = all(array.dtype.kind in "fiu" for array in (matrix, target, weights))
        if not is_numeric or not target.shape == weights.shape == (rows,):
            return None
        if state.features.plan.labels and not (
            state.features.plan.labels == ("0", "1") and ((target == 0) | (target == 1)).all()
        ):
            return None
        place = {name: j for j, name in enumerate(self._names(matrix.shape[1]))}
        names = list(state.model.learner.layout.numbers)
        if place.keys() != set(names):
            return None
        ordered = matrix if list(place) == names else matrix.take([place[n] for n in names], axis=1)
        numbers, target, weights = (
            np.require(a, float, ["C", "W"]) for a in (ordered, target, weights)
        )
        return Block(names, numbers, target, weights)
