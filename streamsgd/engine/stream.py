"""The epochs of rows that no replay sent."""

from typing import NamedTuple

from streamsgd.engine.checkpoint import Checkpoint, EpochSummary
from streamsgd.engine.epochs import KEPT_SUMMARIES
from streamsgd.learning.drift import WITHDRAWING_MOVE, Point, Target, default_epsilon
from streamsgd.learning.learner import Learner
from streamsgd.learning.scores import COST, WEIGHT

_MOST_WAITING_SLOTS = 256  # in all the snapshots that wait to be judged


class _Ending(NamedTuple):
    epoch: int
    snapshot: Learner
    cost: float
    target: Target
    shortfall: float


class LiveEpochs:
    """A batch's epochs are judged together, which is twice as quick as between its rows."""

    def __init__(self, state: Checkpoint) -> None:
        self._model = state.model
        self._waiting: list[_Ending] = []
        self._last: Point | None = None  # of the last snapshot, to save solving it again

    def end(self) -> list[EpochSummary]:
        """Returns the epochs that could wait no longer. The batch is to end with `judged`."""
        model, stream, learner = self._model, self._model.stream, self._model.learner
        if learner is None or not learner.rows or model.is_consensus:
            return []
        sums, snapshot = model.scores.end_epoch(replaces=False), learner.outline()
        cost = sums.item(COST) / (sums.item(WEIGHT) or 1)
        target = Target(model.scores.target_mean, model.scores.target_deviation)
        shortfall = learner.optimizer.end_live_epoch(learner.problem())
        stream.epochs += 1
        epoch = stream.epochs + (model.consensus.epochs[-1].epoch if model.consensus else 0)
        self._waiting.append(_Ending(epoch, snapshot, cost, target, shortfall))
        is_full = len(self._waiting) * learner.layout.size > _MOST_WAITING_SLOTS
        return self.judged() if is_full else []

    def judged(self) -> list[EpochSummary]:
        waiting, self._waiting = self._waiting, []
        return [self._judge(ending) for ending in waiting]

    def _judge(self, ending: _Ending) -> EpochSummary:
        stream, (epoch, snapshot, cost, target, shortfall) = self._model.stream, ending
        before = self._last or (Point.of(stream.snapshots[-1], cost) if stream.snapshots else None)
        now = self._last = Point.of(snapshot, cost)
        moved = now.moved_since(before)
        moves = now.standard_moves(before, default_epsilon(snapshot, target), moved)
        summary = EpochSummary(epoch=epoch, drift=moved.max(), cost=cost, shortfall=shortfall)
        stream.settled = moves <= (WITHDRAWING_MOVE if stream.settled else 1)
        stream.snapshots = [*stream.snapshots[-1:], snapshot]
        stream.summaries = [*stream.summaries, summary][-KEPT_SUMMARIES:]
        return summary
