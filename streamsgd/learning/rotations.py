"""How rows enter a factor's triangle: Gentleman's rotations, without square roots.

The target is the last term. Indices are unsigned, or the compiler could not vectorise these loops.
"""

import numpy as np

from streamsgd.compiled import Floats, inlined, routine

ROUNDING = 1e-11  # what is left of a value, as a share of its column's largest, is noise below
UNDERFLOW = 1e-250
TOGETHER = 4  # the rows that `rotate_together` takes

Rotation = tuple[float, float, float]  # the value that it removes, and the shares of old and new


@inlined
def _rotation(
    pivot: float, value: float, weight: float, largest: float
) -> tuple[float, float, Rotation]:
    """The pivot after it has taken in a value, the weight that the row has left, and how."""
    added = weight * value * value
    grown = pivot + added
    if added < pivot:  # the usual case, in which a subtraction is as exact as a second division
        add = weight * value / grown
        keep = 1 - add * value
    elif value == 0 or (pivot == 0 and (abs(value) <= ROUNDING * largest or added < UNDERFLOW)):
        return pivot, weight, (0.0, 1.0, 0.0)
    else:
        keep, add = pivot / grown, weight * value / grown
    return grown, weight * keep, (value, keep, add)


@inlined
def _rotated(old: float, rotation: Rotation, row: Floats, k: int) -> float:
    """Take from the row what this entry of the triangle explains, and move that toward it."""
    value, keep, add = rotation
    new = row[np.uint64(k)]
    row[np.uint64(k)] = new - old * value
    return float(old * keep + new * add)


@inlined
def rotate_at(
    above: Floats, term: int, first: int, value: float, largest: float, row: Floats, weight: float
) -> float:
    """Take a row into a term's pivot, whose entries begin at `first`. Returns the weight left."""
    above[term], weight, rotation = _rotation(above[term], value, weight, largest)
    for k in range(first, len(above) if rotation[0] != 0 else 0):
        above[np.uint64(k)] = _rotated(above[np.uint64(k)], rotation, row, k)
    return weight


@routine
def rotate_in(triangle: Floats, first: int, largest: Floats, row: Floats, weight: float) -> float:
    """Take in a row's terms from `first` on: the whole update of recursive least squares.

    It leaves in the target's place the error of the fit to the earlier rows. It returns the weight
    that went to that error, which is small if the row was unlike them.
    """
    last = len(triangle) - 1
    for term in range(first, last):
        weight = rotate_at(triangle[term], term, term + 1, row[term], largest[term], row, weight)
    triangle[last, last] += weight * row[last] * row[last]
    return weight


@routine
def rotate_together(
    triangle: Floats, first: int, largest: Floats, rows: Floats, weights: Floats
) -> None:
    """`rotate_in` for four rows, to the same bits, in one pass over the triangle."""
    last = len(triangle) - 1
    a, b, c, d = rows[0], rows[1], rows[2], rows[3]
    of_a, of_b, of_c, of_d = weights[0], weights[1], weights[2], weights[3]
    for term in range(first, last):
        above = triangle[term]
        pivot, of_a, by_a = _rotation(above[term], a[term], of_a, largest[0, term])
        pivot, of_b, by_b = _rotation(pivot, b[term], of_b, largest[1, term])
        pivot, of_c, by_c = _rotation(pivot, c[term], of_c, largest[2, term])
        above[term], of_d, by_d = _rotation(pivot, d[term], of_d, largest[3, term])
        if by_a[0] != 0 or by_b[0] != 0 or by_c[0] != 0 or by_d[0] != 0:
            for k in range(term + 1, len(above)):
                new = _rotated(_rotated(above[np.uint64(k)], by_a, a, k), by_b, b, k)
                above[np.uint64(k)] = _rotated(_rotated(new, by_c, c, k), by_d, d, k)
    for row, weight in ((a, of_a), (b, of_b), (c, of_c), (d, of_d)):
        triangle[last, last] += weight * row[last] * row[last]


@inlined
def eliminate(above: Floats, first: int, value: float, row: Floats) -> None:
    """What `rotate_at` does to the row, with the triangle left as it is."""
    for k in range(first, len(above)):
        row[np.uint64(k)] -= above[np.uint64(k)] * value
