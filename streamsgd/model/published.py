"""The model that checkpoints add up to, and the verdict on it. Any reader computes the same."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint, Consensus, EpochSummary, Stream
from streamsgd.engine.epochs import consensus_at
from streamsgd.engine.feature_state import FeatureState
from streamsgd.engine.partition import pooled, with_plan
from streamsgd.engine.tally import RECENT_ROWS
from streamsgd.engine.version import Version
from streamsgd.features.classes import in_order
from streamsgd.features.plan import TEXT_ID, Plan, Role
from streamsgd.formats.decoder import Decoder
from streamsgd.learning.drift import WITHDRAWING_MOVE, Point, Target, default_epsilon
from streamsgd.learning.learner import Learner, merged
from streamsgd.learning.optimizer import Estimate, Problem
from streamsgd.learning.rival import Rival
from streamsgd.learning.tracker import Tracker
from streamsgd.learning.trials import Trials, win_together
from streamsgd.model.joins import first_wait
from streamsgd.model.leaks import likely_leak
from streamsgd.model.learning_curve import LearningCurve
from streamsgd.model.recent import recent_sums
from streamsgd.model.say import says_of, spoiled_ones, with_say
from streamsgd.model.verdict import Verdict, judge, vetted
from streamsgd.model.vetting import rejected_too_much, worse_than_baseline


class Published:
    """Made from the latest checkpoint of each partition that has one, and there must be one."""

    def __init__(
        self,
        checkpoints: Iterable[Checkpoint],
        decoder: Decoder | None = None,
        epsilon: float | None = None,
    ) -> None:
        stored = sorted(checkpoints, key=lambda checkpoint: checkpoint.position.partition)
        self.settings = stored[0].settings
        self.version = Version.of(stored)
        self.is_provisional = not any(checkpoint.features.plan for checkpoint in stored)
        self.plan, self.knows_loss = _plan_of(stored, decoder or Decoder())
        # Partitions come to a new plan one by one. What they learned by another can't be merged.
        alike = [c for c in stored if c.features.plan in (None, self.plan)]
        self.checkpoints = [with_plan(c, self.plan, decoder or Decoder()).state for c in alike]
        self._generations = {checkpoint.position.generation for checkpoint in stored}
        self._fullest = max(self.checkpoints, key=lambda c: c.position.rows_learned)
        self._given_epsilon = epsilon or self.settings.epsilon

    @property
    def is_rolling_back(self) -> bool:
        return len(self._generations) > 1 or any(c.position.rewind for c in self.checkpoints)

    @cached_property
    def consensus(self) -> Consensus | None:
        """The outcome of the last replayed epoch."""
        awaited = next((c.model.awaited for c in self.checkpoints if c.model.awaited), None)
        known = [consensus_at(awaited, self.checkpoints) if awaited else None]
        known += [checkpoint.model.consensus for checkpoint in self.checkpoints]
        return max(filter(None, known), key=lambda found: found.epochs[-1].epoch, default=None)

    def _is_covered(self, checkpoint: Checkpoint) -> bool:
        """Whether the consensus holds all that this partition knows."""
        if self.consensus is None:
            return False
        is_behind = checkpoint.model.consensus is None or (
            checkpoint.model.consensus.epochs[-1].epoch < self.consensus.epochs[-1].epoch
        )
        took_part = checkpoint.position.partition < self.consensus.end.partitions
        return checkpoint.model.is_consensus or (is_behind and took_part)

    @cached_property
    def _fresh(self) -> list[Checkpoint]:
        """The partitions that have learned something since the consensus, and nothing absurd."""
        learned = [c for c in self.checkpoints if c.model.learner and c.model.learner.rows]
        fresh = [checkpoint for checkpoint in learned if not self._is_covered(checkpoint)]
        spoiled = spoiled_ones([checkpoint.model for checkpoint in fresh])
        return [c for c, is_spoiled in zip(fresh, spoiled, strict=True) if not is_spoiled]

    @cached_property
    def learner(self) -> Learner:
        if self.consensus and not self._fresh:
            return self.consensus.learner
        ahead = {self.checkpoints[k].position.partition: c for k, c in self._challengers.items()}
        learners = (ahead.get(c.position.partition) or self._trusted(c) for c in self._fresh)
        return self._merged(list(filter(None, learners)))

    def _trusted(self, checkpoint: Checkpoint) -> Learner | None:
        """A partition may go quiet in a quarantine, so the merge leaves those rows out."""
        trials = checkpoint.model.trials
        stand_in = trials.stand_in if trials and len(self.checkpoints) > 1 else None
        return stand_in or checkpoint.model.learner

    def _merged(self, fresh: Sequence[Learner], keeps_all: bool = False) -> Learner:
        """Learners that stand for the fresh partitions, with the consensus for the others."""
        parts = list(zip(self._fresh, fresh, strict=True))
        if consensus := self.consensus:
            share = consensus.learner.share(consensus.end.partitions)
            parts += [(c, share) for c in self.checkpoints if self._is_covered(c)]
        says = {} if keeps_all else self._says
        learners = [with_say(learner, says.get(c.position.partition, 1)) for c, learner in parts]
        return merged(learners or [self.settings.new_learner(self.plan, None)])

    @cached_property
    def whole(self) -> Learner | None:
        """The learner that has forgotten nothing, unless that is the one that is served."""
        models = [checkpoint.model for checkpoint in self._fresh or self.checkpoints]
        wholes = [m.trials.whole if m.trials else None for m in models]
        if not any(wholes):
            return None
        learners = [w.learner if w else m.learner for w, m in zip(wholes, models, strict=True)]
        known = list(filter(None, learners))
        return self._merged(known, keeps_all=True) if self._fresh else merged(known)

    @cached_property
    def _challengers(self) -> dict[int, Learner]:
        return win_together([c.model.trials for c in self.checkpoints]) if self.is_live else {}

    @cached_property
    def _says(self) -> dict[int, float]:
        partitions = (checkpoint.position.partition for checkpoint in self.checkpoints)
        return dict(zip(partitions, says_of(self.checkpoints, self._challengers), strict=True))

    @cached_property
    def problem(self) -> Problem:
        return self.learner.problem()

    @cached_property
    def estimate(self) -> Estimate:
        return self.learner.estimate(self.problem, self.rolling_cost or 0.0)

    @cached_property
    def classes(self) -> dict[str, int]:
        """If there are more than two: their labels in order, each with its row of theta."""
        labels = (label for checkpoint in self.checkpoints for label in checkpoint.features.classes)
        return {} if self.learner.classes is None else in_order(labels, self.learner.classes)

    def of_class(self, label: str | None) -> Published:
        """As if that class's score were the only one. Without a label, a score that is always 0."""
        (theta, uncertainty, *_), view = self.estimate, copy(self)
        view.classes = {}
        if label is None:
            view.estimate = Estimate(*np.zeros((2, theta.shape[-1])))
        else:
            view.estimate = Estimate(theta[self.classes[label]], uncertainty[self.classes[label]])
        return view

    @cached_property
    def roles(self) -> dict[str, Role]:
        late = {n: r for c in reversed(self.checkpoints) for n, r in c.features.late_roles.items()}
        dropped = dict.fromkeys(self.learner.dropped, TEXT_ID)
        return self.plan.roles | dict(sorted(late.items())) | dropped

    @cached_property
    def rolling_cost(self) -> float | None:
        costs = np.concatenate([c.model.scores.recent_costs() for c in self.checkpoints])
        return float(costs.mean()) if len(costs) else None

    @cached_property
    def sums(self) -> Floats:
        """The scores of a replay's last epoch, or else of every row of the stream."""
        if self.consensus and not self._fresh:
            return self.consensus.sums
        return self._as_served(np.sum([c.model.scores.of_all() for c in self.checkpoints], axis=0))

    def latest_sums(self, rows: float = RECENT_ROWS) -> Floats:
        """The scores of about so many rows; or of an epoch whose rows have no one order."""
        is_dealt = self.consensus and not self._fresh and len(self.checkpoints) > 1
        if self.learner.repeating or is_dealt:
            return self.sums
        return self._as_served(recent_sums(self.checkpoints, rows))

    def _as_served(self, sums: Floats) -> Floats:
        return self._curve.as_merged(sums) if self._curve else sums

    @cached_property
    def _curve(self) -> LearningCurve | None:
        """After a replay, each partition has gone on from the merge."""
        if len(self._fresh) < 2 or self.consensus or not self.is_live:
            return None
        parts = [c.model.learner for c in self._fresh if c.model.learner]
        return LearningCurve(parts, self.learner, self.problem, self.estimate)

    @cached_property
    def leak(self) -> list[str]:
        late = self.latest_sums(min(self.learner.rows / 2, RECENT_ROWS))
        parts = [(c.position.rows_learned, c.model.scores.target_mean) for c in self.checkpoints]
        mean = sum(rows * own for rows, own in parts) / (sum(rows for rows, _ in parts) or 1)
        return likely_leak(self.learner, self.estimate, mean, late)

    @property
    def target(self) -> Target:
        if self.consensus and not self._fresh:
            return Target(self.consensus.target_mean, self.consensus.target_deviation)
        scores = self._fullest.model.scores
        return Target(scores.target_mean, scores.target_deviation)

    @property
    def is_live(self) -> bool:
        return any(checkpoint.model.epoch is None for checkpoint in self._fresh)

    @property
    def epsilon(self) -> float | None:
        """None where each term's standard error stands for it."""
        if self._given_epsilon or self.is_live:
            return self._given_epsilon
        return default_epsilon(self.learner, self.target)

    @cached_property
    def epochs(self) -> list[EpochSummary]:
        """The latest few. On a stream, the last one has the drift of the merged model."""
        kept = filter(None, (c.model.stream.summaries for c in self._fresh))
        summaries = max(kept, key=lambda own: own[-1].epoch, default=[])
        if not summaries:
            return self.consensus.epochs if self.consensus else []
        before, after = self._snapshots
        drift = float(after.moved_since(before).max())
        return [*summaries[:-1], summaries[-1].model_copy(update={"drift": drift})]

    @cached_property
    def _snapshots(self) -> tuple[Point | None, Point]:
        """The merged model at each partition's last two epoch ends.

        A partition that is still in its first epoch holds nothing up: it counts as it is now.
        """
        cost = self.rolling_cost or 0.0
        kept = [
            c.model.stream.snapshots or [c.model.learner.outline()]
            for c in self._fresh
            if c.model.learner
        ]
        after = Point.of(self._merged([snapshots[-1] for snapshots in kept]), cost)
        if all(len(snapshots) < 2 for snapshots in kept):
            return None, after
        return Point.of(self._merged([snapshots[0] for snapshots in kept]), cost), after

    @cached_property
    def verdict(self) -> Verdict:
        faults = [
            *rejected_too_much(self.checkpoints, self.plan.labels),
            *worse_than_baseline(self.learner.loss, self.latest_sums()),
        ]
        return vetted(self._convergence(), faults, self.leak)

    def _convergence(self) -> Verdict:
        if not self.learner.rows and (reason := first_wait(self.checkpoints)):
            return Verdict("learning", reason)
        if not self.knows_loss:
            return Verdict("learning", "The target has had one value so far. Name the --loss.")
        if not self.is_live:
            epochs = [] if self._fresh else self.epochs
            is_still = bool(epochs) and epochs[-1].drift <= (self.epsilon or 0)
            return judge(epochs, is_still, self.learner, self.target)
        epochs = self.epochs if any(c.model.stream.epochs for c in self._fresh) else []
        verdict = judge(epochs, bool(epochs) and self._is_still(), self.learner, self.target)
        if verdict.name in ("converged", "noise_floor") and self._partitions_disagree():
            return Verdict(
                "stalled",
                "The partitions have learned different models, whose average fits none of them. "
                "Leave --alpha out: the default optimizer merges partitions exactly.",
            )
        return verdict

    def as_one_partition(self) -> Checkpoint:
        """A checkpoint that goes on from this model, and holds none of its messages."""
        whole = self._fullest.clone()
        for counter in ("rows_learned", "rows_rejected", "rows_skipped"):
            total = sum(getattr(c.position, counter) for c in self.checkpoints)
            setattr(whole.position, counter, total)
        late = {name: role for name, role in self.roles.items() if name not in self.plan.roles}
        # A new choice of terms would begin without all this.
        plan = self.plan.model_copy(update={"is_final": bool(self.plan.terms)})
        whole.features = FeatureState(plan=plan, late_roles=late, doubts=whole.features.doubts)
        whole.features.classes = [*self.classes]
        whole.join = whole.model.hindsight = None
        whole.position.partition, whole.model.epoch, whole.position.rewind = 0, None, None
        if len(self.checkpoints) > 1 or self.consensus:
            whole.model.learner = self.learner.clone()
            whole.model.consensus, whole.model.stream = None, Stream()
            whole.model.learner.go_live()
            whole.model.is_consensus = False
            rival = Rival(learner=self.whole.clone()) if self.whole else None
            whole.model.tracker = Tracker(trials=Trials(whole=rival))
            whole.model.scores.stand_for(self.sums, self.latest_sums())
            whole.model.changes = sum(checkpoint.model.changes for checkpoint in self.checkpoints)
        kept = whole.model
        kept.learner = kept.learner.for_export() if kept.learner else None
        for rival in kept.trials.rivals if kept.trials else ():
            rival.learner = rival.learner.for_export()
        return whole

    def _is_still(self) -> bool:
        heard = (c.model.stream for c in self._fresh if self._says[c.position.partition] > 0.5)
        if any(stream.epochs < stream.unsettled_epochs for stream in heard):
            return False
        before, after = self._snapshots
        floor = default_epsilon(self.learner, self.target)
        outlines = [c.model.learner.outline() for c in self._fresh if c.model.learner]
        now = Point.of(self._merged(outlines), self.rolling_cost or 0.0)
        if now.standard_moves(after, floor) > WITHDRAWING_MOVE:
            return False
        if self.epsilon:
            return self.epochs[-1].drift <= self.epsilon
        were_settled = all(c.model.stream.settled for c in self._fresh if c.model.stream.epochs > 1)
        return after.standard_moves(before, floor) <= (WITHDRAWING_MOVE if were_settled else 1)

    @property
    def _point(self) -> Point:
        theta, uncertainty, *_ = self.estimate
        return Point(self.problem.coordinates, theta, uncertainty)

    def _partitions_disagree(self) -> bool:
        """An average of plain SGD's thetas is a model only if they are all the same one."""
        if not self.learner.optimizer.has_rate or len(self._fresh) < 2:
            return False
        own = [Point.of(c.model.learner, 0.0) for c in self._fresh if c.model.learner]
        floor = default_epsilon(self.learner, self.target)
        return any(self._point.standard_moves(point, floor) > 2 for point in own)


def _plan_of(checkpoints: Sequence[Checkpoint], decoder: Decoder) -> tuple[Plan, bool]:
    """The model's plan or, until there is one, a guess from the messages that are held."""
    latest_first = sorted(checkpoints, key=lambda checkpoint: -checkpoint.position.generation)
    if plan := next(filter(None, (c.features.plan for c in latest_first)), None):
        return plan, True
    sample = pooled(checkpoints, decoder).guess()
    return sample.plan, sample.knows_loss
