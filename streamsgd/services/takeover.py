"""Where a partition's new owner goes on from, and whether the log still allows it."""

import logging

from streamsgd.engine.checkpoint import Checkpoint, Origin
from streamsgd.engine.settings import Settings
from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Bounds
from streamsgd.services.topics import Topics

log = logging.getLogger(__name__)


def continued(state: Checkpoint, settings: Settings) -> Checkpoint:
    """A stored checkpoint, ready to learn on under these settings."""
    settings.check_continues(state.settings, state.plan)
    state = state.clone()
    state.settings = settings.model_copy(update={"loss": settings.loss or state.settings.loss})
    return state


def bridge_gap(
    state: Checkpoint, topics: Topics, origin: Origin, log_now: Bounds, accept: bool
) -> None:
    """Refuse a log that does not go on from the checkpoint or, if told to, go on from its start."""
    if state.rewind and state.next_offset >= state.rewind.learn_until:  # they were to be skipped
        state.next_offset = max(state.next_offset, min(log_now.start, state.rewind.skip_until))
    place, offset = f"{topics.input}[{state.partition}]", state.next_offset
    if state.origin != origin:
        gap = f"{place} is not the topic that the model has learned up to offset {offset}: it was re-created, or this is another cluster"
    elif offset < log_now.start:
        gap = (
            f"The model has learned {place} up to offset {offset}, but the log now starts at "
            f"{log_now.start}: a gap of {log_now.start - offset:,} offsets was deleted unlearned"
        )
    elif offset > log_now.end:
        gap = f"The model has learned {place} up to offset {offset}, but the log was truncated to {log_now.end}"
    else:
        return
    is_truncated = state.origin == origin and offset > log_now.end
    resume_at = log_now.stable_end if is_truncated else log_now.start
    if not accept:
        raise StreamsgdError(
            f"{gap}. Go on from offset {resume_at} with --accept-gap, or begin another model with "
            "--name."
        )
    log.warning("%s. Going on from offset %d.", gap, resume_at)
    state.origin, state.next_offset, state.rewind = origin, resume_at, None
