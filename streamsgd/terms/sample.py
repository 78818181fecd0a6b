"""What terms are chosen from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from streamsgd.learning.examples import Examples
from streamsgd.learning.losses import LossName


@dataclass(frozen=True)
class TermSample:
    examples: Examples
    numbers: Sequence[str]  # the names of its dense numbers
    loss: LossName
    classes: int = 0  # if there are more than two; then the target is the index of one
    bags: Sequence[str] = ()
    cycles: Mapping[str, float] = field(default_factory=dict)  # each one's period
    most_cells: int = 1500
    quantile: float = 0.5
    times: Collection[str] = ()  # numbers that are times too, and so will leave any knots behind
    starts: Sequence[int] = ()  # each partition's first example, if they are in a stream's order
