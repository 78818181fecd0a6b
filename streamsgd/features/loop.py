"""The one loop from cells to features, for learning and for predicting alike."""

from typing import Any

import numpy as np

from streamsgd.compiled import Floats, Ints, inlined, kernel, routine
from streamsgd.features.profile import MAX_MAGNITUDE
from streamsgd.formats.table import Cells

# A field's use is one of these, or else its place among the dense numbers.
# A time has a cell under its own name only where it is no time.
IGNORED, UNKNOWN, TARGET, WEIGHT, SPARSE, CATEGORY, TIME = range(-1, -8, -1)
# What can be wrong with a row. Of several, the last of these is told.
FIT, BARE, BAD_NUMBER, BAD_WEIGHT, BAD_TARGET, UNKNOWN_FIELD = range(6)
# What makes a row an example. A class that is not written as a number is NaN here.
NEEDS_TARGET, NEEDS_WEIGHT, LOWEST_TARGET, HAS_CLASSES, NEGATIVE_CLASS, POSITIVE_CLASS = range(6)
UNUSABLE = np.inf  # the value of text that is no number, or neither class
_CODE_BITS = 32


@kernel
def featurize(
    cells: Cells, text_values: Floats, header: Ints, rules: Floats, out: tuple[Any, ...]
) -> tuple[int, int, bool]:
    """Returns the rows kept, the faults noted, and whether no dense number is missing.

    `header` has each field's use, and its rank in alphabetical order.
    A pair's code is its field, or a category's text counted on from the last field. `outcomes`
    gets the targets and the weights. `notes` gets the bounds of the pairs, the rows kept, and each
    fault's row, kind and cell.
    """
    starts, ends, fields, values, text_fields = cells
    numbers, codes, amounts, outcomes, notes = out
    uses, ranks = header[0], header[1]
    kept = faults = pairs = notes[0, 0] = 0
    is_complete = True
    for row in range(len(starts)):
        dense, present, fault, culprit = numbers[kept], 0, FIT, 0
        target = np.nan if rules[NEEDS_TARGET] else 0.0
        weight = np.nan if rules[NEEDS_WEIGHT] else 1.0
        for j in range(len(dense)):
            dense[j] = np.nan
        for k in range(starts[row], ends[row]):
            code = field = int(fields[np.uint64(k)])
            value, is_text = values[np.uint64(k)], field < 0
            if is_text:
                code, field, value = len(uses) + ~code, text_fields[~code], text_values[~code]
            use = uses[np.uint64(field)]
            if use >= 0 and abs(value) <= MAX_MAGNITUDE:
                dense[np.uint64(use)] = value
                present += 1
                continue
            if use == IGNORED or value != value:
                continue
            found = FIT if abs(value) <= MAX_MAGNITUDE or use == CATEGORY else BAD_NUMBER
            if use == TARGET:
                target = _class_of(rules, value) if rules[HAS_CLASSES] and not is_text else value
                found = FIT if rules[LOWEST_TARGET] <= target <= MAX_MAGNITUDE else BAD_TARGET
            elif use == WEIGHT:
                weight, found = value, FIT if found == FIT else BAD_WEIGHT
            elif use == UNKNOWN:
                found = UNKNOWN_FIELD
            elif use < 0:
                code = code if use == CATEGORY else field  # a number is one, however it came
                codes[pairs], amounts[pairs] = ranks[field] << _CODE_BITS | code, value
                pairs += 1
            if found > fault:
                fault, culprit = found, k
        first = notes[0, kept]
        if fault < BAD_WEIGHT and not weight >= 0:
            fault, culprit = BAD_WEIGHT, -1
        elif fault == FIT and rules[NEEDS_TARGET] and present == 0 and pairs == first:
            fault = BARE
        if target == target and fault != FIT:
            notes[2, faults], notes[3, faults], notes[4, faults] = row, fault, culprit
            faults += 1
        if target != target or fault != FIT or weight == 0:
            pairs = first
            continue
        if pairs > first:
            _put_in_order(codes[first:pairs], amounts[first:pairs])
        outcomes[0, kept], outcomes[1, kept] = target, weight
        notes[0, kept + 1], notes[1, kept] = pairs, row
        kept, is_complete = kept + 1, is_complete and present == len(dense)
    return kept, faults, is_complete


@inlined
def _class_of(rules: Floats, value: float) -> float:
    is_positive = value == rules[POSITIVE_CLASS]
    return 1.0 * is_positive if is_positive | (value == rules[NEGATIVE_CLASS]) else UNUSABLE


@routine
def _put_in_order(codes: Ints, amounts: Floats) -> None:
    """Shell sort by the ranks, which it then takes off. So the order of keys changes no sum."""
    gap = len(codes)
    while gap > 1:
        gap = gap // 4 | 1
        for k in range(gap, len(codes)):
            code, amount, place = codes[k], amounts[k], k
            while place >= gap and codes[place - gap] > code:
                codes[place], amounts[place] = codes[place - gap], amounts[place - gap]
                place -= gap
            codes[place], amounts[place] = code, amount
    for k in range(len(codes)):
        codes[k] &= (1 << _CODE_BITS) - 1
