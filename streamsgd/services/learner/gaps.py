"""Whether the input's log still goes on from a checkpoint."""

import logging

from streamsgd.engine.checkpoint import Origin, Position
from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Bounds

log = logging.getLogger(__name__)


def bridge_gap(position: Position, topic: str, origin: Origin, now: Bounds, accept: bool) -> None:
    """Refuse a log that does not go on from the checkpoint or, if told to, go on where it can."""
    # Messages that were to be skipped are not missed, nor those that an earlier plan has learned.
    while (rewind := position.rewind) and position.next_offset < now.start:
        if position.next_offset < rewind.learn_until and not rewind.is_for_plan:
            break
        position.next_offset = min(now.start, max(rewind.learn_until, rewind.skip_until))
        position.rewind = rewind.at(position.next_offset)
    offset, resume_at = position.next_offset, now.start
    if position.origin != origin:
        cause = "the topic has been re-created since, or this is another cluster"
    elif offset < now.start:
        cause = (
            f"the log now starts at {now.start}: a gap of {now.start - offset:,} offsets was "
            "deleted unlearned"
        )
    elif offset > now.end:
        cause, resume_at = f"the log was truncated to {now.end}", now.stable_end
    else:
        return
    gap = f"The model has learned {topic}[{position.partition}] up to offset {offset}, but {cause}."
    if not accept:
        raise StreamsgdError(
            f"{gap} Go on from offset {resume_at} with --accept-gap, or begin another model with "
            "--name."
        )
    log.warning("%s Going on from offset %d.", gap, resume_at)
    if position.origin != origin or offset > now.end:
        position.first_offset, position.left_out = -1, []
    position.origin, position.next_offset, position.rewind = origin, resume_at, None
