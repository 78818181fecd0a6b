"""Arithmetic on vectors in a fixed order, which BLAS does not promise."""

from streamsgd.compiled import Floats, inlined, kernel


@kernel
def inner(one: Floats, other: Floats) -> float:
    """Added up in order, so that slots which are ahead of their rows change no bit."""
    total = 0.0
    for j in range(len(one)):
        total += one[j] * other[j]
    return total


@inlined
def add_multiple(total: Floats, amount: float, row: Floats) -> None:
    for j in range(len(row)):
        total[j] += amount * row[j]
