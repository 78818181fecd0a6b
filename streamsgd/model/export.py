"""A model as one JSON document that any language can score from. See docs/model-file.md."""

import base64
import binascii
import math
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ValidationError

from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint, CorruptError
from streamsgd.engine.migration import format_of
from streamsgd.errors import StreamsgdError
from streamsgd.features.derived import Derivation
from streamsgd.features.plan import derivations
from streamsgd.learning.coordinates import Coordinates
from streamsgd.learning.examples import ABSENT
from streamsgd.learning.layout import HASH_BUCKETS, Arrival, Layout
from streamsgd.learning.losses import Link, LossName
from streamsgd.learning.scoring import (
    FILL,
    HIGH,
    LIMIT,
    LOW,
    REQUIRED,
    VALUE,
    ScoringTable,
    sum_absent,
)
from streamsgd.learning.terms import Term, Terms
from streamsgd.model.effects import effects_of
from streamsgd.model.joins import first_wait
from streamsgd.model.published import Published
from streamsgd.model.uncertainty import Known, Uncertainty, known_of
from streamsgd.sources.source import Notation

FORMAT = 2


class Number(BaseModel):
    coefficient: float
    mean: float  # stands in for a missing value
    required: bool  # whether every row that was learned had it
    term: int | None = None  # its place in the covariance
    variance: float | None = None  # of the coefficient, if it has no such place
    sparse: bool = False  # whether it is expected in few rows; only speed depends on that
    notation: Notation | None = None
    range: tuple[float, float] | None = None  # within which it is kept, in a model with terms


class Category(BaseModel):
    coefficients: dict[str, float]
    missing: float
    unseen: float  # the mean over the rows that were learned
    required: bool
    hash_buckets: int | None = None
    terms: dict[str, int] = {}
    missing_term: int | None = None
    shares: dict[str, float] = {}  # of the rows, for each label that has a term
    variances: dict[str, float] = {}  # for each label that has none
    unseen_variance: float = 0.0
    notation: Notation | None = None


class FittedTerm(Term):
    coefficients: tuple[float, ...]  # by cell; `categories` has those of a column's own labels
    shares: tuple[float, ...]  # of the rows that were learned, by cell
    term: int | None = None  # the place of its first cell in the covariance


class FittedTerms(Terms):
    terms: tuple[FittedTerm, ...] = ()


class Export(BaseModel):
    format: int = FORMAT
    model_version: str
    target: str
    loss: LossName
    link: Link
    score_limit: float | None = None  # format 1 has none
    labels: tuple[str, ...] | None
    intercept: float
    numbers: dict[str, Number]
    categories: dict[str, Category]
    derived: dict[str, Derivation] = {}  # by the field that they are made from
    terms: FittedTerms | None = None
    means: dict[str, float] = {}  # of what each column and cross adds; the strongest is first
    classes: dict[str, Export] | None = None  # of more than two, the score of each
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

    def tabulated(self) -> tuple[Layout, Floats]:
        """The layout and scoring table that it was written from, but for the order of labels."""
        numbers = sorted(self.numbers.items(), key=lambda item: item[1].sparse)
        layout = Layout.of(
            self.terms,
            numbers=[name for name, _ in numbers],
            dense=sum(not number.sparse for _, number in numbers),
            hashed=[name for name, column in self.categories.items() if column.hash_buckets],
        )
        labels = ((name, key) for name, c in self.categories.items() for key in c.coefficients)
        layout = layout.with_(Arrival(0, "label", *label) for label in labels)
        table = np.zeros((HIGH + 1 if self.terms else LOW, layout.size + len(layout.labels)))
        table[VALUE, 0] = self.intercept
        for slot, (_, number) in enumerate(numbers, start=1):
            table[: REQUIRED + 1, slot] = number.coefficient, number.mean, number.required
            table[LOW:, slot] = number.range or ()
        for term, start in (
            zip(self.terms.terms, self.terms.starts, strict=False) if self.terms else ()
        ):
            table[VALUE, layout.cells][start : start + len(term.coefficients)] = term.coefficients
        for name, place in layout.unseen_places.items():
            column = self.categories[name]
            table[VALUE, layout.slots(name)] = [column.coefficients[k] for k in layout.labels[name]]
            table[: REQUIRED + 1, place] = column.unseen, column.missing, column.required
        table[LIMIT] = math.inf if self.score_limit is None else self.score_limit
        sum_absent(layout.links, table)
        return layout, table

    @property
    def shares(self) -> Floats:
        """Of all terms' cells."""
        terms = self.terms.terms if self.terms else ()
        return np.array([share for term in terms for share in term.shares])

    def checkpoint(self) -> Checkpoint:
        try:
            return Checkpoint.from_bytes(base64.b64decode(self.state))
        except binascii.Error, CorruptError:
            raise CorruptError(
                "The model file's `state` is damaged, so it cannot be loaded. Export it again."
            ) from None


def require_rows(model: Published) -> Published:
    """A model that has learned nothing, as after a rollback to the start, would only say 0."""
    if not model.learner.rows:
        raise StreamsgdError(
            first_wait(model.checkpoints)
            or f"Version {model.version} has learned no row, so it can't predict. Send it "
            "messages, or roll back to a version that `streamsgd history` lists."
        )
    return model


def export_of(model: Published, with_state: bool = True, with_intervals: bool = True) -> Export:
    if model.estimate.theta.ndim > 1:
        return _of_many_classes(model, with_state)
    coordinates = model.problem.coordinates
    layout, table = coordinates.layout, ScoringTable(model.learner).fill(model.estimate.theta)
    values, means, required = table[[VALUE, FILL, REQUIRED]].tolist()
    known = known_of(model) if with_intervals else Known()
    numbers = {
        name: Number(
            coefficient=values[slot],
            mean=means[slot],
            required=bool(required[slot]),
            sparse=slot > layout.dense,
            term=known.terms.get(slot),
            variance=known.variances.get(slot),
            range=table[LOW:, slot].tolist() if layout.terms else None,
        )
        for slot, name in enumerate(layout.numbers, start=1)
    }
    categories = {
        name: _category(coordinates, name, table, place, known)
        for place, name in enumerate(layout.labels, layout.size)
    }
    for name, role in model.plan.roles.items():
        if feature := numbers.get(name) or categories.get(name):
            feature.notation = role.notation
    return Export(
        model_version=str(model.version),
        target=model.settings.target,
        loss=model.plan.loss,
        link=model.learner.loss.traits.link,
        score_limit=table[LIMIT] if table[LIMIT] < math.inf else None,
        labels=model.plan.labels,
        intercept=values[0],
        numbers=numbers,
        categories=categories,
        derived=derivations(model.roles),
        terms=layout.terms and _fitted(coordinates, table[VALUE], known),
        means={name: effect.mean for name, effect in effects_of(model.learner, table).items()},
        uncertainty=known.uncertainty,
        state=_state_of(model) if with_state else "",
    )


def _of_many_classes(model: Published, with_state: bool) -> Export:
    """Its own score is 0. All classes have their parts in the same order."""
    export = export_of(model.of_class(None), with_state=False)
    names = effects_of(model.learner, ScoringTable(model.learner).fill(model.estimate.theta))
    export.classes = {c: export_of(model.of_class(c), with_state=False) for c in model.classes}
    for own in (export, *export.classes.values()):
        own.means = {name: own.means[name] for name in names}
    export.labels, export.state = tuple(model.classes), _state_of(model) if with_state else ""
    return export


def _state_of(model: Published) -> str:
    return base64.b64encode(model.as_one_partition().to_bytes()).decode()


def _fitted(coordinates: Coordinates, values: Floats, known: Known) -> FittedTerms:
    layout, counts = coordinates.layout, coordinates.scaler.counts
    terms, fitted = layout.terms or Terms(), []
    for term, start in zip(terms.terms, terms.starts, strict=False):
        first = layout.cells.start + start
        own = [] if term.labels else values[first : first + term.size].tolist()
        shares = (counts[first : first + term.size] / (counts[0] or 1.0)).tolist()
        place = known.terms.get(first)
        fitted.append(FittedTerm(**dict(term), coefficients=own, shares=shares, term=place))
    return FittedTerms(terms=fitted, bags=layout.bags, cycles=terms.cycles)


def _category(
    coordinates: Coordinates, column: str, table: Floats, place: int, known: Known
) -> Category:
    layout, counts = coordinates.layout, coordinates.scaler.counts
    slots = dict(sorted(zip(layout.labels[column], layout.slots(column).tolist(), strict=True)))
    values, seen = table[VALUE, list(slots.values())], counts[list(slots.values())]
    shares = dict(zip(slots, (seen / (seen.sum() or 1)).tolist(), strict=True))
    term_of, variances = known.terms, known.variances
    baseline = coordinates.baselines.get(column, ABSENT) if known.has_baselines else ABSENT
    terms = {label: term_of[s] for label, s in slots.items() if s in term_of and s != baseline}
    return Category(
        coefficients=dict(zip(slots, values.tolist(), strict=True)),
        missing=table[FILL, place],
        unseen=table[VALUE, place],
        required=bool(table[REQUIRED, place]),
        hash_buckets=HASH_BUCKETS if column in layout.hashed else None,
        terms=terms,
        missing_term=term_of.get(baseline),
        shares={label: shares[label] for label in terms},
        variances={label: variances[s] for label, s in slots.items() if s in variances},
        unseen_variance=known.spread(values - table[VALUE, place], list(slots.values())),
    )
