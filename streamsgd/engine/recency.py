"""How much say each partition has once the data has changed, told by the rows' timestamps.

Only their order counts, and one partition alone can't silence the others. So a clock that runs
ahead gains a partition no more than its rows do.
"""

from collections.abc import Sequence

from streamsgd.compiled import Ints
from streamsgd.engine.checkpoint import ModelState, Stream

_CLEARING_ROWS = 256  # since a change elsewhere, in which a partition would have seen it too
_HALF_LIFE_ROWS, _HALF_LIFE_ROWS_A_TERM = 2000, 20
_LEAST_SAY = 1e-9  # so that features which no other partition has stay as they were


def mark(stream: Stream, timestamps_ms: Ints) -> None:
    """Given those of the rows that were counted last. Two marks stay for each power of four."""
    last, first = stream.rows - 1, stream.rows - len(timestamps_ms)
    strides = (1 << bits for bits in range(0, last.bit_length() + 2, 2))
    rows = {row for s in strides for row in (last // s * s, last // s * s - s) if row >= 0}
    stream.marks_ms = {
        row: timestamps_ms.item(row - first) if row >= first else stream.marks_ms[row]
        for row in sorted(rows)
        if row >= first or row in stream.marks_ms
    }


def rows_after(stream: Stream, time_ms: int) -> int:
    """At least so many have come."""
    return stream.rows - min(
        (r for r, ms in stream.marks_ms.items() if ms > time_ms), default=stream.rows
    )


def say_of(own: ModelState, others: Sequence[ModelState]) -> float:
    """The share of its evidence that counts. 0 if all is from before a change of the topic."""
    if not own.stream.marks_ms or not own.learner:
        return 1.0
    marks = own.stream.marks_ms
    cleared_ms = marks[
        max((r for r in marks if r <= own.stream.rows - _CLEARING_ROWS), default=min(marks))
    ]
    witnesses = [o for o in others if o.stream.changed_ms and o.stream.changed_ms >= cleared_ms]
    if not witnesses and not own.stream.changed_ms:
        return 1.0
    ahead = [o.stream.rows for o in witnesses if o.changes > own.changes]
    rows = own.stream.rows + sum(other.stream.rows for other in others)
    if own.stream.changed_ms < cleared_ms and (len(ahead) > 1 or sum(ahead) > 2 / 3 * rows):
        return 0.0
    silent_rows = sum(rows_after(other.stream, marks[max(marks)]) for other in others)
    half_life = _HALF_LIFE_ROWS + _HALF_LIFE_ROWS_A_TERM * own.learner.layout.size
    return float(max(0.5 ** (silent_rows / half_life), _LEAST_SAY))
