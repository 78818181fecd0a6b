"""The latest rows of a whole topic, to which each partition gives its share."""

from collections.abc import Sequence

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.tally import BLOCK_MESSAGES, RECENT_ROWS

_TICK_MS = 1e-3  # puts messages with equal timestamps, or with none, in order


def recent_sums(checkpoints: Sequence[Checkpoint], rows: float = RECENT_ROWS) -> Floats:
    """The scores of about so many rows."""
    rows = min(rows, sum(checkpoint.position.rows_learned for checkpoint in checkpoints))
    shares = zip(checkpoints, _shares(checkpoints, rows), strict=True)
    sums: Floats = np.sum([c.model.scores.of_latest(rows * share) for c, share in shares], axis=0)
    return sums


def recent_rejections(checkpoints: Sequence[Checkpoint], messages: float) -> Floats:
    """The shares of about so many messages that were rejected, by their target."""
    parts = [
        share * c.model.tally.rejected_shares(c.position.messages, messages * share)
        for c, share in zip(checkpoints, _shares(checkpoints, messages), strict=True)
    ]
    rejected: Floats = np.sum(parts, axis=0)
    return rejected


def _shares(checkpoints: Sequence[Checkpoint], messages: float) -> Floats:
    """Each partition's, of so many latest messages, going by their timestamps."""
    if len(checkpoints) == 1:
        return np.ones(1)
    clocks = [clock_of(checkpoint) for checkpoint in checkpoints]
    times = np.unique(np.concatenate([times for times, _ in clocks]))[::-1]
    since = np.array([np.interp(times, *clock) for clock in clocks])
    counts = np.array([np.interp(messages, since.sum(axis=0), own) for own in since])
    shares: Floats = counts / (counts.sum() or 1)
    return shares


def clock_of(checkpoint: Checkpoint) -> tuple[Floats, Floats]:
    """Rising times, and how many messages have come since each."""
    tally, messages = checkpoint.model.tally, checkpoint.position.messages
    began_ms = tally.began_ms or {0: 0}
    since = np.array([*(messages - block * BLOCK_MESSAGES for block in began_ms), 0.0])
    # A timestamp that is ahead of a later message's is wrong.
    times = np.minimum.accumulate([tally.last_ms, *reversed(began_ms.values())])[::-1]
    return times - since * _TICK_MS, since
