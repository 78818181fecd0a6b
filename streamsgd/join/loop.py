"""The one loop that finds each row's label, and stops at the first row that has to wait."""

import math
from typing import Any, NamedTuple

import numpy as np

from streamsgd.compiled import Codes, Flags, Floats, Ints, inlined, kernel
from streamsgd.join.keys import NO_KEY
from streamsgd.join.reading import NO_ROW
from streamsgd.join.state import (
    BLIND,
    DELAY_BINS,
    EARLY_STAMP,
    HOLE_AT,
    IN_THE_DARK,
    KEYLESS,
    MATCHED,
    OLD_STAMP,
    OUTCOMES,
    PRECEDED,
    RECENT_KEYS,
    RECENT_TIMES,
    REPEATED,
    UNLABELLED,
)
from streamsgd.join.table import EVER, KEY, LINK, LINK_BITS, PLACE, PLACE_BITS, TIME, VALUE, head_of

NOT_A_ROW, CROWDED = -1, -2
MOST_OF_A_KEY = 100_000
# A run of rows without a label of any key is a hole, once so many labels were to be expected.
_FEWEST_OF_A_HOLE, _MISSED_LABELS = 200, 30
_LABEL_BITS, _ROWS_AHEAD = 16, 128


class AtHand(NamedTuple):
    """What there is of the labels."""

    entries: Ints
    values: Floats
    heads: Codes
    ticks: Ints
    tick_ms: int
    declared: Ints  # places in order, and the time up to which each one's partition had closed
    floor_ms: int
    deleted_ms: int
    horizon_ms: int  # no label that is yet to be read takes effect before it
    wait_ms: int
    oldest_ms: int  # by how much a row may be older than those before it
    default: float


@kernel
def settle(labels: tuple[Any, ...], rows: Any, state: Any, out: Any) -> int:
    """Returns how many of the rows are settled, or CROWDED.

    `rows` has their keys, times, and the times past which they are in the future. `out` gets each
    one's outcome, target, time from which that was known, and label's time and place.
    """
    known, (keys, times, limits), (counts, delays, recent) = AtHand(*labels), rows, state
    (outcomes, targets, known_ms, label_ms, places), wait_ms, tick = out, known.wait_ms, 0
    seen, has_default = counts[:OUTCOMES].sum(), known.default == known.default
    newest = max(recent)
    for i, key in enumerate(keys):
        if i % _ROWS_AHEAD == 0:
            _warm(known, keys[i : i + _ROWS_AHEAD], places[i:])
        time, outcome = times[i], NOT_A_ROW if key == NO_ROW else UNLABELLED
        targets[i], known_ms[i], places[i] = np.nan, 0, 0
        if outcome != NOT_A_ROW:
            outcome = _flaw(key, time, limits[i], recent, newest, known.oldest_ms)
        if outcome == UNLABELLED:
            if time - wait_ms < known.floor_ms:
                return i
            best, effect = _first_label(known, key, time)
            if best == CROWDED:
                return CROWDED
            if effect >= known.horizon_ms:
                return i
            if best >= 0:
                outcome, targets[i], known_ms[i] = MATCHED, known.values[best, VALUE], effect
                label_ms[i], places[i] = known.entries[best, TIME], known.entries[best, PLACE] + 1
            else:
                targets[i], known_ms[i] = known.default, effect
            if has_default:
                tick = _tick_from(known.ticks, tick, time // known.tick_ms + 1)
            if has_default and _is_blind(known, counts, time, tick, best >= 0):
                outcome, targets[i] = BLIND, np.nan
            elif best >= 0:
                share = max(label_ms[i] - time, 1) / wait_ms
                delays[min(int(-4 * math.log2(share)), DELAY_BINS - 1)] += 1
                counts[PRECEDED] += label_ms[i] < time
        outcomes[i] = outcome
        if outcome != NOT_A_ROW:
            recent[seen % RECENT_TIMES], seen = time, seen + 1
            newest = max(newest, time)
            counts[outcome] += 1
    return len(keys)


@inlined
def _warm(known: AtHand, keys: Ints, links: Ints) -> None:
    """Bring their chains into the cache. In loops this short, the misses overlap."""
    for k, key in enumerate(keys):
        links[k] = known.heads[head_of(known.heads, key)]
    for _ in range(2):
        for k in range(len(keys)):
            links[k] = known.entries[np.uint64(max(links[k] - 1, 0)), LINK] & (1 << LINK_BITS) - 1


@inlined
def _flaw(key: int, time: int, limit: int, recent: Ints, newest: int, oldest_ms: int) -> int:
    """UNLABELLED for a row that has none."""
    if key == NO_KEY or time > limit:
        return KEYLESS if key == NO_KEY else EARLY_STAMP
    far_later = 0
    for k in range(RECENT_TIMES if newest > time + oldest_ms else 0):
        far_later += (recent[k] > time + oldest_ms) & (recent[k] <= limit)
    return OLD_STAMP if time <= 0 or 2 * far_later > RECENT_TIMES else UNLABELLED


@inlined
def _first_label(known: AtHand, key: int, time: int) -> tuple[int, int]:
    """Its entry and its effect; or -1 and the end of the wait."""
    entries, deadline = known.entries, time + known.wait_ms
    best, first, link = -1, (deadline, EVER, EVER), int(known.heads[head_of(known.heads, key)])
    for _ in range(MOST_OF_A_KEY):
        if link == 0:
            return best, first[0]
        entry = entries[np.uint64(link - 1)]
        if entry[KEY] == key and abs(entry[TIME] - time) <= known.wait_ms:
            effect = max(
                entry[TIME] + (entry[LINK] >> LINK_BITS), _declared(known.declared, entry[PLACE])
            )
            if _precedes((effect, entry[TIME], entry[PLACE]), first):
                best, first = link - 1, (effect, entry[TIME], entry[PLACE])
        link = entry[LINK] & (1 << LINK_BITS) - 1
    return CROWDED, 0


@inlined
def _precedes(a: tuple[int, int, int], b: tuple[int, int, int]) -> bool:
    return a[0] < b[0] or (a[0] == b[0] and (a[1] < b[1] or (a[1] == b[1] and a[2] < b[2])))


@inlined
def _declared(declared: Ints, place: int) -> int:
    """The time up to which the clock had closed a label's partition when it came; or 0."""
    places, low, high = declared[0], 0, declared.shape[1]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if places[middle] <= place else (low, middle)
    is_own = low > 0 and places[low - 1] >> PLACE_BITS == place >> PLACE_BITS
    return int(declared[1, low - 1]) if is_own else 0


@kernel
def timely_ticks(ticks: Ints, tick_ms: int, declared: Ints, out: Ints) -> int:
    """Those with a label that came before the clock had passed them. Returns how many.

    Labels that are filled in later light no hole, or its rows would be relearned as unlabelled.
    """
    count = 0
    for k, tick in enumerate(ticks[0]):
        is_new = count == 0 or out[count - 1] != tick
        if is_new and _declared(declared, ticks[1, k]) // tick_ms <= tick:
            out[count], count = tick, count + 1
    return count


@inlined
def _tick_from(ticks: Ints, near: int, tick: int) -> int:
    """The place of the first that is not before it."""
    while near > 0 and ticks[near - 1] >= tick:
        near -= 1
    while near < len(ticks) and ticks[near] < tick:
        near += 1
    return near


@inlined
def _is_blind(known: AtHand, counts: Ints, time: int, tick: int, is_matched: bool) -> bool:
    """Whether the row lies in a hole of the labels, where having none says nothing.

    All rows there are left out, with a label or not, until labels have come again before one.
    """
    ticks, wait_ms = known.ticks, known.wait_ms
    has_after = is_matched or (
        tick < len(ticks) and ticks[tick] < (time + wait_ms) // known.tick_ms
    )
    before = tick - 1 - (tick > 0 and ticks[tick - 1] == time // known.tick_ms)
    has_before = before >= 0 and ticks[before] > (time - wait_ms) // known.tick_ms
    # While few rows have had a label, labels may just be rare, and one is enough to end a hole.
    is_over = has_before and (has_after or counts[MATCHED] < _MISSED_LABELS)
    if is_over if counts[IN_THE_DARK] > counts[HOLE_AT] else has_after:
        counts[IN_THE_DARK] = 0
        return time < known.deleted_ms
    if counts[IN_THE_DARK] == 0:
        rows_a_label = (counts[MATCHED] + counts[UNLABELLED] + 2) // (counts[MATCHED] + 1)
        counts[HOLE_AT] = max(_FEWEST_OF_A_HOLE, _MISSED_LABELS * rows_a_label)
    counts[IN_THE_DARK] += 1
    return bool(counts[IN_THE_DARK] > counts[HOLE_AT] or time < known.deleted_ms)


def tagged(keys: Ints, places: Ints) -> Ints:
    """Keys, with a little of their labels' places for their lowest bits."""
    return (
        keys >> _LABEL_BITS << _LABEL_BITS
        | (places + (places >> PLACE_BITS) * 257) & (1 << _LABEL_BITS) - 1
    )


@kernel
def find_repeats(keys: Ints, first: int, index: Codes, counts: Ints, is_new: Flags) -> None:
    """Of the tagged keys from `first` on, count those that have just come before.

    `is_new` gets whether that was not with the same label. `index` has room for all keys twice.
    """
    for k, key in enumerate(keys):
        slot, before = key >> _LABEL_BITS & len(index) - 1, 0
        while index[slot] and not before:
            before = index[slot] * (keys[index[slot] - 1] >> _LABEL_BITS == key >> _LABEL_BITS)
            slot = slot if before else slot + 1 & len(index) - 1
        index[slot] = k + 1
        if k >= first:
            is_repeat = before > 0 and k - before < RECENT_KEYS
            counts[REPEATED] += is_repeat
            is_new[k - first] = not (is_repeat and keys[before - 1] == key)
