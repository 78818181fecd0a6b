"""One version of a model, ready to answer."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from streamsgd.model.export import Export, export_of
from streamsgd.model.pictures import Curve, HeatMap, pictures_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published
from streamsgd.model.report import report_of
from streamsgd.model.scorer import PredictionError


class Served:
    """Only the predictor is made at once. The report, which is dearer, waits until it is wanted."""

    def __init__(self, export: Export, model: Callable[[], Published], written_s: float) -> None:
        self.export = export
        self.predictor = Predictor(export)
        self._model, self._written_s = model, written_s
        with suppress(PredictionError):  # or the first request would wait for the compiler
            self.predictor.predict_records([{}], impute=True).intervals()

    @classmethod
    def of(cls, model: Published, written_s: float) -> Self:
        return cls(export_of(model, with_state=False), lambda: model, written_s)

    @property
    def age_s(self) -> float:
        """Since its checkpoint or file was written."""
        return max(round(time.time() - self._written_s, 3), 0.0)

    @cached_property
    def model(self) -> Published:
        return self._model()

    @cached_property
    def report(self) -> dict[str, Any]:
        return report_of(self.model).model_dump(mode="json")

    @cached_property
    def pictures(self) -> list[Curve | HeatMap]:
        return pictures_of(self.predictor)


class Saved(Served):
    """A model from a file, which keeps what was learned but not how the learning ended."""

    def __init__(self, path: Path) -> None:
        export = Export.load(path)
        super().__init__(export, lambda: Published([export.checkpoint()]), path.stat().st_mtime)

    @cached_property
    def report(self) -> dict[str, Any]:
        return super().report | {
            "model_version": self.export.model_version,
            "verdict": None,
            "advice": "This model comes from a file, and does not change.",
        }
