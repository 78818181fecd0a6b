"""What happens at an epoch's end: drift, and on a replay the merge that all go on from."""

from collections.abc import Iterable, Sequence

import numpy as np

from streamsgd.engine.checkpoint import Checkpoint, Consensus, EpochSummary
from streamsgd.engine.log import EpochEnd
from streamsgd.learning.drift import Point
from streamsgd.learning.learner import merged
from streamsgd.learning.scores import COST, WEIGHT

KEPT_SUMMARIES = 8


def consensus_at(end: EpochEnd, checkpoints: Iterable[Checkpoint]) -> Consensus | None:
    """The outcome of a replay's epoch, or None while some partition has not reached its end.

    One that has gone on carries the outcome with it, and can't finish the next epoch alone.
    """
    arrived = {}
    for checkpoint in checkpoints:
        if checkpoint.model.consensus and _is_same(checkpoint.model.consensus.end, end):
            return checkpoint.model.consensus
        if checkpoint.model.awaited and _is_same(checkpoint.model.awaited, end):
            arrived[checkpoint.position.partition] = checkpoint
    if len(arrived) < end.partitions:
        return None
    return _conclude([arrived[partition] for partition in sorted(arrived)])


def _is_same(one: EpochEnd, other: EpochEnd) -> bool:
    return (one.run_id, one.epoch) == (other.run_id, other.epoch)


def _conclude(checkpoints: Sequence[Checkpoint]) -> Consensus:
    models = [checkpoint.model for checkpoint in checkpoints]
    first = models[0]
    assert first.awaited
    before = first.consensus
    learner = merged([m.learner for m in models if m.learner]).clone()
    sums = np.sum([m.scores.of_open_epoch() for m in models], axis=0)
    problem = learner.problem()
    stride = learner.optimizer.end_epoch(problem, float(sums[COST]))
    reached = Point(problem.coordinates, stride.proposal, stride.proposal)
    began = Point.of(before.learner, 0.0) if before else None
    summary = EpochSummary(
        epoch=before.epochs[-1].epoch + 1 if before else 1,
        drift=reached.moved_since(began, with_strays=True).max(),
        cost=sums[COST] / (sums[WEIGHT] or 1),
        shortfall=stride.shortfall,
        whole=all(m.epoch and m.awaited and m.epoch.messages == m.awaited.rows for m in models),
    )
    earlier = before if before and learner.repeating else None
    return Consensus(
        end=first.awaited,
        learner=learner,
        epochs=[*(earlier.epochs if earlier else []), summary][-KEPT_SUMMARIES:],
        sums=sums,
        first_sums=earlier.first_sums if earlier else sums,
        target_mean=first.scores.target_mean,
        target_deviation=first.scores.target_deviation,
    )
