"""From a checkpoint to the one that goes on under a new plan.

The log is learned again, which gives the model that the new plan would have made from the start,
whenever the partition heard of it. Where retention has taken part of the log, a column changes its
type or two classes are joined by more, and the rest of the model stays; so does a file's model when
its stream brings more classes. Nothing can stay of another loss, or of a new choice of terms.
"""

import numpy as np

from streamsgd.engine.checkpoint import Checkpoint, Rewind
from streamsgd.engine.feature_state import FeatureState, StrayMessages
from streamsgd.features.plan import Plan, class_id
from streamsgd.formats.messages import Messages
from streamsgd.formats.names import covers


def must_relearn(state: Checkpoint, plan: Plan, log_start: int) -> bool:
    old = state.features.plan
    assert old
    kept = old.terms and old.terms.without(_retyped_fields(old, plan))
    is_other = (plan.loss, plan.terms) != (old.loss, kept) or plan.sampled > old.sampled
    outgrows_its_file = not old.is_guess and plan.has_many_classes != old.has_many_classes
    return (log_start <= state.position.first_offset and not outgrows_its_file) or is_other


def is_confirmed(old: Plan, new: Plan) -> bool:
    """Whether more rows have only chosen the same again."""
    return old == new.model_copy(update={"sampled": old.sampled, "is_final": old.is_final})


def with_fitting_terms(old: Plan, revision: Plan) -> Plan:
    """Without those that were chosen for another loss, or another type of a column.

    The choice is then open again.
    """
    if not old.terms:
        return revision
    terms = old.terms.without(_retyped_fields(old, revision)) if old.loss == revision.loss else None
    reopened = {"terms": terms, "sampled": 0, "is_final": False}
    return revision if terms == old.terms else revision.model_copy(update=reopened)


def _retyped_fields(old: Plan, new: Plan) -> list[str]:
    return [name for name, role in new.roles.items() if old.roles.get(name) != role]


def begun_again(state: Checkpoint, plan: Plan, log_start: int) -> Checkpoint:
    """With the way marked out to where it has been, past what rollbacks have skipped."""
    at, start = state.position, max(log_start, state.position.first_offset)
    ahead = [(at.rewind.learn_until, at.rewind.skip_until), *at.rewind.then] if at.rewind else []
    reached = max([at.next_offset, *map(max, ahead)])
    way = Rewind(learn_until=0, skip_until=0, then=[*at.left_out, (reached, reached)])
    waiting = [o for o in at.rewind.unreported if o >= at.next_offset] if at.rewind else []
    way.is_for_plan, way.unreported = True, waiting + state.features.unreported
    way.retyped = at.rewind.retyped if at.rewind else []
    if (old := state.features.plan) and plan.sampled > old.sampled:
        relabelled = [state.settings.target] * (old.labels != plan.labels)
        way.retyped = sorted({*way.retyped, *_retyped_fields(old, plan), *relabelled})
    kept = {name: getattr(at, name) for name in ("partition", "origin", "generation", "left_out")}
    new = Checkpoint.new(
        state.settings, plan, next_offset=start, first_offset=start, rewind=way.at(start), **kept
    )
    new.keep_decisions(state)
    return new


def retyped(old: Checkpoint, plan: Plan) -> tuple[Checkpoint, Messages]:
    """Without what it knew of the columns that change, and with the messages that they cost."""
    state = old.clone()
    features, model, strays = state.features, state.model, strays_of(state.features, plan)
    maps = plan.maps
    changed = [n for n, role in features.roles.items() if plan.roles.get(n, role).kind != role.kind]
    changed += [n for n in features.late_roles if n not in plan.roles and covers(maps, n)]
    gone = {*changed, *plan.roles}
    features.late_roles = {n: role for n, role in features.late_roles.items() if n not in gone}
    others = ~np.isin(features.strays.offsets, strays.offsets)
    kept = StrayMessages()
    kept.keep(features.strays.messages()[others], np.array(features.strays.fields)[others].tolist())
    two = features.plan.labels if features.plan and plan.has_many_classes else None
    features.plan, features.strays, features.unreported = plan, kept, []
    if two and not (model.learner and model.learner.rows):
        model.learner = model.tracker = None
    if (changed or two) and model.learner and model.learner.rows:
        if changed:
            model.learner = model.learner.without(set(changed))
        if two:
            features.classes, ids = [*two], np.array([*map(class_id, two)])
            model.learner = model.learner.for_more_classes(ids, model.scores.mean_weight)
            model.scores.expect_more_classes(ids)
        # Every other learner that it keeps has the old columns, or the old classes.
        model.stream.snapshots, model.tracker, model.consensus = [], None, None
        model.hindsight = None
        if model.is_consensus or model.epoch:
            model.learner.go_live()
            model.is_consensus, model.epoch = False, None
    state.position.rows_rejected -= len(strays)
    model.tally.forget_rejections()
    return state, strays


def strays_of(features: FeatureState, plan: Plan) -> Messages:
    """Those that were rejected for a guess which this plan has revised."""
    return features.strays.messages()[np.isin(features.strays.fields, plan.revised)]


def news_of(plan: Plan) -> str:
    chosen = [f"terms are chosen from {plan.sampled:,} messages"] if plan.sampled else []
    return "; ".join([*plan.revisions(), *chosen])
