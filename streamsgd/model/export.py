"""A model as one JSON document that any language can score from. See docs/model-file.md."""

import base64
import binascii
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint, CorruptError
from streamsgd.engine.migration import format_of
from streamsgd.errors import StreamsgdError
from streamsgd.learning.coordinates import Coordinates, is_always_present
from streamsgd.learning.layout import HASH_BUCKETS
from streamsgd.learning.losses import SQUARED, LossName
from streamsgd.model.coefficients import Coefficients
from streamsgd.model.published import Published
from streamsgd.model.report import knows_covariance
from streamsgd.sources.source import Notation

FORMAT = 1
_MOST_TERMS_WITH_COVARIANCE = 300

Link = Literal["identity", "logistic", "exp"]
_LINKS: dict[LossName, Link] = {"logistic": "logistic", "poisson": "exp"}


class Number(BaseModel):
    coefficient: float
    mean: float  # stands in for a missing value
    required: bool  # whether every row that was learned had it
    term: int | None = None  # its place in the covariance
    notation: Notation | None = None


class Category(BaseModel):
    coefficients: dict[str, float]
    missing: float
    unseen: float  # the mean over the rows that were learned
    required: bool
    hash_buckets: int | None = None
    terms: dict[str, int] = {}
    missing_term: int | None = None
    shares: dict[str, float] = {}  # of the rows, for each label that has a term
    notation: Notation | None = None


class Uncertainty(BaseModel):
    covariance: list[list[float]]  # of the terms, numbers being less their means; 0 is the constant
    noise_variance: float
    degrees_of_freedom: float | None


class Export(BaseModel):
    format: int = FORMAT
    model_version: str
    target: str
    loss: LossName
    link: Link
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
        path = path.resolve()  # a link, such as /dev/stdout, stays a link
        unfinished = path.with_name(path.name + ".part")
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        text = path.read_bytes()
        try:
            format_of(text, FORMAT, "model file")
            return cls.model_validate_json(text)
        except ValidationError:
            raise StreamsgdError(
                f"{path} is not a streamsgd model. Write one with `streamsgd export` or `-o`."
            ) from None

    def checkpoint(self) -> Checkpoint:
        try:
            return Checkpoint.from_bytes(base64.b64decode(self.state))
        except (binascii.Error, CorruptError):
            raise CorruptError(
                "The model file's `state` is damaged, so it cannot be loaded. Export it again."
            ) from None


def require_rows(model: Published) -> Published:
    """A model that has learned nothing, as after a rollback to the start, would only say 0."""
    if not model.learner.rows:
        raise StreamsgdError(
            f"Version {model.version} has learned no row, so it can't predict. Send it messages, "
            "or roll back to a version that `streamsgd history` lists."
        )
    return model


def export_of(model: Published, with_state: bool = True) -> Export:
    frame = model.problem.frame
    layout, counts, means = frame.layout, frame.scaler.counts, frame.scaler.means()
    found = Coefficients(frame, model.estimate.theta)
    uncertainty, term_of = _uncertainty(model)
    numbers = {
        name: Number(
            coefficient=found.values[slot],
            mean=means[slot],
            required=is_always_present(counts[slot], counts[0]),
            term=term_of.get(slot),
        )
        for slot, name in enumerate(layout.numbers, start=1)
    }
    categories = {name: _category(frame, name, found.values, term_of) for name in layout.labels}
    for name, role in model.plan.roles.items():
        if feature := numbers.get(name) or categories.get(name):
            feature.notation = role.notation
    return Export(
        model_version=str(model.version),
        target=model.settings.target,
        loss=model.plan.loss,
        link=_LINKS.get(model.plan.loss, "identity"),
        labels=model.plan.labels,
        intercept=found.values[0],
        numbers=numbers,
        categories=categories,
        uncertainty=uncertainty,
        state=base64.b64encode(model.as_one_partition().to_bytes()).decode() if with_state else "",
    )


def _category(frame: Coordinates, column: str, found: Floats, term_of: dict[int, int]) -> Category:
    layout, counts = frame.layout, frame.scaler.counts
    slots = dict(sorted(zip(layout.labels[column], layout.slots(column).tolist(), strict=True)))
    values, seen = found[list(slots.values())], counts[list(slots.values())]
    shares = dict(zip(slots, (seen / (seen.sum() or 1)).tolist(), strict=True))
    terms = {label: term_of[slot] for label, slot in slots.items() if slot in term_of}
    missing, unseen, missing_term = 0.0, 0.0, None
    if column not in layout.hashed:  # the baseline's slot holds the coefficient of being missing
        missing, values[0], missing_term = values[0], 0.0, terms.pop(min(slots), None)
        unseen = float((values * list(shares.values())).sum())
    required = is_always_present(seen.sum(), counts[0])
    return Category(
        coefficients=dict(zip(slots, values.tolist(), strict=True)),
        missing=unseen if required else missing,
        unseen=unseen,
        required=required,
        hash_buckets=HASH_BUCKETS if column in layout.hashed else None,
        terms=terms,
        missing_term=missing_term,
        shares={label: shares[label] for label in terms},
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
