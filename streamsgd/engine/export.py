"""A model as one JSON document that any language can score from. See docs/formats.md."""

import base64
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from streamsgd.engine.checkpoint import Checkpoint, check_format
from streamsgd.engine.coefficients import Coefficients
from streamsgd.engine.published import Published
from streamsgd.engine.report import knows_covariance
from streamsgd.errors import StreamsgdError
from streamsgd.learning.layout import HASH_BUCKETS
from streamsgd.learning.losses import SQUARED, LossName

FORMAT = 1
_MOST_TERMS_WITH_COVARIANCE = 300


class Number(BaseModel):
    coefficient: float
    mean: float  # stands in for a missing value
    required: bool  # whether every row that was learned had it
    term: int | None = None  # its place in the covariance


class Category(BaseModel):
    coefficients: dict[str, float]
    missing: float
    unseen: float  # the mean over the rows that were learned
    required: bool
    hash_buckets: int | None = None
    terms: dict[str, int] = {}
    missing_term: int | None = None


class Uncertainty(BaseModel):
    covariance: list[list[float]]  # of the terms, numbers being less their means; 0 is the constant
    noise_variance: float
    degrees_of_freedom: float | None


class Export(BaseModel):
    format: int = FORMAT
    model_version: str
    target: str
    loss: LossName
    link: Literal["identity", "logistic", "exp"]
    labels: tuple[str, str] | None
    intercept: float
    numbers: dict[str, Number]
    categories: dict[str, Category]
    uncertainty: Uncertainty | None
    state: str  # a checkpoint in base64, to go on learning from

    def save(self, path: Path) -> None:
        """Readers of the path see the old model or the new one, never a part."""
        text = self.model_dump_json(indent=1) + "\n"
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")
            return
        unfinished = path.with_name(path.name + ".part")
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        text = path.read_bytes()
        try:
            check_format(_Format.model_validate_json(text).format, FORMAT, "model file")
            return cls.model_validate_json(text)
        except ValidationError:
            raise StreamsgdError(
                f"{path} is not a streamsgd model. Write one with `streamsgd export` or `-o`."
            ) from None

    def checkpoint(self) -> Checkpoint:
        return Checkpoint.from_bytes(base64.b64decode(self.state))


class _Format(BaseModel):
    format: int


def export_of(model: Published, with_state: bool = True) -> Export:
    frame, learner = model.problem.frame, model.learner
    layout, counts, means = frame.layout, frame.scaler.counts, frame.scaler.means()
    found = Coefficients(frame, model.estimate.theta)
    uncertainty, term_of = _uncertainty(model)
    is_complete = counts[0] * (1 - 1e-12)
    numbers = {
        name: Number(
            coefficient=found.values[slot],
            mean=means[slot],
            required=bool(counts[slot] >= is_complete),
            term=term_of.get(slot),
        )
        for slot, name in enumerate(layout.numbers, start=1)
    }
    categories = {}
    for column, known in layout.labels.items():
        slots, is_hashed = layout.slots(column), column in layout.hashed
        values, terms = (
            found.values[slots],
            dict(zip(known, map(term_of.get, slots.tolist()), strict=True)),
        )
        missing, missing_term = 0.0, None
        if not is_hashed:  # the baseline's slot holds the coefficient of being missing
            baseline = list(known).index(min(known))
            missing, values[baseline], missing_term = values[baseline], 0.0, terms.pop(min(known))
        unseen = (
            0.0 if is_hashed else float((values * counts[slots]).sum() / (counts[slots].sum() or 1))
        )
        required = bool(counts[slots].sum() >= is_complete)
        categories[column] = Category(
            coefficients=dict(sorted(zip(known, values.tolist(), strict=True))),
            missing=unseen if required else missing,
            unseen=unseen,
            required=required,
            hash_buckets=HASH_BUCKETS if is_hashed else None,
            terms={label: term for label, term in terms.items() if term is not None},
            missing_term=missing_term,
        )
    return Export(
        model_version=str(model.version),
        target=model.settings.target,
        loss=model.plan.loss,
        link={"logistic": "logistic", "poisson": "exp"}.get(model.plan.loss, "identity"),  # type: ignore[arg-type]
        labels=model.plan.labels,
        intercept=found.values[0],
        numbers=numbers,
        categories=categories,
        uncertainty=uncertainty,
        state=base64.b64encode(model.as_one_partition().to_bytes()).decode() if with_state else "",
    )


def _uncertainty(model: Published) -> tuple[Uncertainty | None, dict[int, int]]:
    """The covariance, and each slot's place in it."""
    frame, (_, _, solution, noise) = model.problem.frame, model.estimate
    if not solution or not knows_covariance(model) or solution.rank > _MOST_TERMS_WITH_COVARIANCE:
        return None, {}
    centres, factors = frame.units
    root = solution.variance_root * factors[:, None]
    root[0] += (root * (frame.scaler.means() - centres)[:, None]).sum(axis=0)
    root = root[solution.solved]
    is_squared = model.learner.loss.kind == SQUARED
    uncertainty = Uncertainty(
        covariance=np.einsum("ik,jk->ij", root, root * noise).tolist(),
        noise_variance=noise * is_squared,
        degrees_of_freedom=max(model.learner.rows - solution.rank, 1) if is_squared else None,
    )
    return uncertainty, {slot: term for term, slot in enumerate(solution.solved.tolist())}
