"""What users are told about a model."""

from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel

from streamsgd.engine.checkpoint import time_of
from streamsgd.errors import listed, quoted
from streamsgd.features.derived import origins
from streamsgd.features.plan import Reason, derivations
from streamsgd.formats.records import MAX_FIELDS
from streamsgd.learning.metrics import metrics
from streamsgd.learning.scoring import ScoringTable
from streamsgd.model.coefficients import Coefficients
from streamsgd.model.effects import effects_of
from streamsgd.model.joins import JoinReport, join_report
from streamsgd.model.published import Published
from streamsgd.model.verdict import VerdictName
from streamsgd.terms.text import text_of


class ColumnReport(BaseModel):
    kind: str  # number, category, hashed, time, words, items, bag or ignored
    reason: str = ""
    missing: int = 0
    categories: int = 0


class PartitionReport(BaseModel):
    partition: int
    next_offset: int
    rows_learned: int


class ChangeReport(BaseModel):
    partition: int
    offset: int
    time: str | None  # that message's timestamp, in ISO 8601


class Fit(BaseModel):
    intercept: float
    coefficients: dict[str, float]


class Report(BaseModel):
    verdict: VerdictName
    advice: str
    model_version: str
    provisional: bool
    live: bool
    target: str
    loss: str
    optimizer: str
    labels: tuple[str, ...] | None
    huber_threshold: float | None
    epochs: int
    drift: float | None
    epsilon: float | None
    rows_learned: int
    rows_rejected: int
    rows_skipped: int
    rows_waiting: int
    labels_unmatched: int
    join: JoinReport | None
    rolling_cost: float | None
    terms: str | None
    effects: dict[str, float]
    theta: list[float]
    intercept: float
    coefficients: dict[str, float]
    classes: dict[str, Fit] | None  # of more than two, in place of the intercept and coefficients
    standard_errors: dict[str, float]
    recent_scores: dict[str, float]
    recent_baseline_scores: dict[str, float]
    scores: dict[str, float]
    baseline_scores: dict[str, float]
    first_epoch_scores: dict[str, float] | None
    changes: int
    latest_changes: list[ChangeReport]
    without_forgetting: Fit | None
    columns: dict[str, ColumnReport]
    notes: list[str]
    partitions: list[PartitionReport]


def report_of(model: Published) -> Report:
    learner, checkpoints = model.learner, model.checkpoints
    coordinates, has_many = model.problem.coordinates, model.plan.has_many_classes
    found = Coefficients(coordinates, (model.of_class(None) if has_many else model).estimate.theta)
    of_classes = {
        c: Coefficients(coordinates, model.estimate.theta[k]) for c, k in model.classes.items()
    }
    last = model.epochs[-1] if model.epochs else None
    scores, baseline_scores = metrics(learner.loss, model.sums)
    recent_scores, recent_baseline_scores = metrics(learner.loss, model.latest_sums())
    columns, join = dict(_columns(model)), join_report(checkpoints)
    effects = effects_of(learner, ScoringTable(learner).fill(model.estimate.theta))
    return Report(
        verdict=model.verdict.name,
        advice=model.verdict.advice,
        model_version=str(model.version),
        provisional=model.is_provisional,
        live=model.is_live,
        target=model.settings.target,
        loss=model.plan.loss,
        optimizer=learner.optimizer.name,
        labels=model.plan.labels or tuple(model.classes) or None,
        huber_threshold=learner.loss.threshold,
        epochs=last.epoch if last else 0,
        drift=last.drift if last else None,
        epsilon=model.epsilon,
        rows_learned=sum(checkpoint.position.rows_learned for checkpoint in checkpoints),
        rows_rejected=sum(checkpoint.position.rows_rejected for checkpoint in checkpoints),
        rows_skipped=sum(checkpoint.position.rows_skipped for checkpoint in checkpoints),
        rows_waiting=join.rows_waiting if join else 0,
        labels_unmatched=join.labels_unmatched if join else 0,
        join=join,
        rolling_cost=model.rolling_cost,
        terms=learner.layout.terms and text_of(learner.layout.terms),
        effects={name: effect.deviation for name, effect in effects.items()},
        theta=[
            term
            for own in of_classes.values() or [found]
            for term in (own.terms[0], *own.named(own.terms).values())
        ],
        intercept=found.values[0],
        coefficients={} if has_many else found.named(found.values),
        classes={label: _fit(own) for label, own in of_classes.items()} if has_many else None,
        standard_errors=_standard_errors(model, found),
        recent_scores=recent_scores,
        recent_baseline_scores=recent_baseline_scores,
        scores=scores,
        baseline_scores=baseline_scores,
        first_epoch_scores=model.consensus and metrics(learner.loss, model.consensus.first_sums)[0],
        changes=sum(checkpoint.model.changes for checkpoint in checkpoints),
        latest_changes=_latest_changes(model),
        without_forgetting=_without_forgetting(model),
        columns=columns,
        notes=[*(join.advice if join else ()), *_notes(model, found, columns)],
        partitions=[
            PartitionReport.model_validate(c.position, from_attributes=True) for c in checkpoints
        ],
    )


def knows_covariance(model: Published) -> bool:
    """The textbook formula needs a likelihood, more rows than terms, and no lasso."""
    learner, estimate = model.learner, model.estimate
    is_textbook = learner.loss.traits.is_likelihood and not learner.penalty.l1
    return bool(estimate.solution and learner.rows and estimate.noise < 1e200 and is_textbook)


def _standard_errors(model: Published, found: Coefficients) -> dict[str, float]:
    solution = model.estimate.solution
    if solution is None or not knows_covariance(model):
        return {}
    root = np.apply_along_axis(found.in_own_units, 0, solution.variance_root)
    errors = np.hypot.reduce(root, axis=1) * np.sqrt(model.estimate.noise)
    solved = set(np.flatnonzero(solution.variance_root.any(axis=1)).tolist())
    named = {name: e for name, e in found.named(errors).items() if found.slots[name] in solved}
    return {"intercept": errors[0]} | named


def _latest_changes(model: Published) -> list[ChangeReport]:
    changes = sorted(
        (change.time_ms, checkpoint.position.partition, change.offset)
        for checkpoint in model.checkpoints
        for change in checkpoint.model.latest_changes
    )
    return [
        ChangeReport(partition=partition, offset=offset, time=time_of(time_ms))
        for time_ms, partition, offset in changes
    ]


def _without_forgetting(model: Published) -> Fit | None:
    if model.whole is None or model.plan.has_many_classes:
        return None
    problem = model.whole.problem()
    return _fit(Coefficients(problem.coordinates, model.whole.optimizer.theta_source(problem)()))


def _fit(found: Coefficients) -> Fit:
    return Fit(intercept=found.values[0], coefficients=found.named(found.values))


def _columns(model: Published) -> Iterator[tuple[str, ColumnReport]]:
    """The fields, and after them what is derived from any."""
    layout, counts = model.learner.layout, model.learner.scaler.counts
    slot_of, roles = layout.number_slots, model.roles
    columns = {n: ColumnReport(kind=r.kind, reason=r.reason.value) for n, r in roles.items()}
    for name in origins(derivations(roles)):
        if name in slot_of or name in layout.labels:
            kind = "number" if name in slot_of else "bag" if name in layout.bags else "category"
            columns[name] = ColumnReport(kind=kind)
    for name, column in columns.items():
        if name in slot_of:
            column.missing = round(counts[0] - counts[slot_of[name]])
        elif name in layout.labels:
            lacking = counts[0] - counts[layout.slots(name)].sum()
            column.missing = 0 if name in layout.bags else round(lacking)
            column.categories = len(layout.labels[name])
        if name in layout.hashed:
            column.kind = "hashed"
        yield name, column


def _notes(
    model: Published, found: Coefficients, columns: dict[str, ColumnReport]
) -> Iterator[str]:
    learner, settings, solution = model.learner, model.settings, model.estimate.solution
    if model.is_provisional:
        yield "The model is provisional: its loss and column types are guessed from the first rows."
    if model.leak:
        yield (
            f"The target follows almost exactly from {listed(model.leak)}, which is likely a leak. "
            "Name in --ignore what is not known at the time of a prediction."
        )
    if model.plan.revised:
        yield f"A guess was wrong, so there is a new plan: {'; '.join(model.plan.revisions())}."
    if third := model.plan.third_class:
        yield (
            f"{quoted(settings.target)} has more than two classes, since {quoted(third)} keeps "
            "coming. If that is a mistake in the data, correct it or leave its rows out."
        )
    if len(model.roles) >= MAX_FIELDS and not settings.sparse:
        yield f"The model has its limit of {MAX_FIELDS:,} fields, and further ones are left out."
    if learner.optimizer.name == "adaptive" != settings.optimizer and not settings.terms:
        yield f"With more than {learner.max_terms} terms, the adaptive optimizer has taken over."
    if changes := sum(checkpoint.model.changes for checkpoint in model.checkpoints):
        yield f"The data changed ({changes:,} so far), and the model forgot what came before."
    if not_features := [n for n, r in model.roles.items() if r.reason is Reason.NOT_IN_FEATURES]:
        yield f"Not in --features, so left out: {listed(not_features)}."
    late = [n for n, r in model.roles.items() if n not in model.plan.roles and r.kind != "ignored"]
    if late and not settings.sparse:
        yield f"Rare or absent in the first rows, and learned since: {listed(late)}."
    for name, column in columns.items():
        if (role := model.roles.get(name)) and (note := role.note(name, bool(settings.terms))):
            yield note
        elif column.kind == "hashed":
            yield f"{quoted(name)} is hashed: it has over {learner.max_categories:,} categories."
        elif column.kind == "category" and column.reason:
            yield f"{quoted(name)} is learned as categories ({column.reason}). --numeric overrules."
    lines = () if settings.sparse else found.slots.keys() & learner.layout.number_slots.keys()
    if gapped := [n for n, c in columns.items() if c.missing and n in lines]:
        cells = sum(columns[name].missing for name in gapped)
        yield f"Missing values ({cells:,}) are imputed by the mean in {listed(gapped)}."
    is_term, slot_of = model.problem.coordinates.is_term, learner.layout.number_slots
    if constant := [name for name in learner.layout.numbers if not is_term[slot_of[name]]]:
        yield f"Constant so far, so their weight is 0: {listed(constant)}."
    is_dependent = is_term & (solution.is_dependent if solution else False)
    if dependent := [name for name, slot in found.slots.items() if is_dependent[slot]]:
        yield f"Linearly dependent on the terms before them (collinear): {listed(dependent)}."
    if unseen := [n for n in settings.features if not any(c.startswith(n) for c in columns)]:
        yield f"Named in --features but not seen yet: {listed(unseen)}."
