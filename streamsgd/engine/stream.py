"""The epochs of rows that no replay sent."""

from streamsgd.engine.checkpoint import Checkpoint, EpochSummary
from streamsgd.engine.epochs import KEPT_SUMMARIES
from streamsgd.learning.drift import WITHDRAWING_MOVE, Point, Target, default_epsilon
from streamsgd.learning.scores import COST, WEIGHT


class LiveEpochs:
    def __init__(self, state: Checkpoint) -> None:
        self._state = state
        self._last: Point | None = None  # of the last snapshot, to save solving it again

    def end(self) -> EpochSummary | None:
        state, stream, learner = self._state, self._state.model.stream, self._state.model.learner
        if learner is None or not learner.rows or state.model.is_consensus:
            return None
        sums = state.model.scores.end_epoch(replaces=False)
        cost = float(sums[COST] / (sums[WEIGHT] or 1))
        before = self._last or (Point.of(stream.snapshots[-1], cost) if stream.snapshots else None)
        snapshot = learner.outline()
        now = self._last = Point.of(snapshot, cost)
        target = Target(state.model.scores.target_mean, state.model.scores.target_deviation)
        moved = now.moved_since(before)
        moves = now.standard_moves(before, default_epsilon(learner, target), moved)
        replayed = state.model.consensus.epochs[-1].epoch if state.model.consensus else 0
        stream.epochs += 1
        summary = EpochSummary(
            epoch=replayed + stream.epochs,
            drift=moved.max(),
            cost=cost,
            shortfall=learner.optimizer.end_live_epoch(learner.problem()),
        )
        stream.settled = moves <= (WITHDRAWING_MOVE if stream.settled else 1)
        stream.snapshots = [*stream.snapshots[-1:], snapshot]
        stream.summaries = [*stream.summaries, summary][-KEPT_SUMMARIES:]
        return summary
