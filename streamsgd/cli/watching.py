"""The monitor's view: a line for each epoch and verdict, and on a terminal a live status."""

import logging
import sys
from itertools import islice

from streamsgd.cli.display import announce, compared
from streamsgd.engine.progress import Curves
from streamsgd.learning.metrics import metrics
from streamsgd.model.published import Published

log = logging.getLogger("streamsgd")

_MOST_EPOCHS_AT_ONCE = 50
_CLEAR_LINE = "\r\x1b[K"


class Watching:
    def __init__(self) -> None:
        self._epoch = 0
        self._verdict = "learning"

    def show(self, model: Published, curves: Curves) -> None:
        self._status("")
        epochs = curves.epochs | {summary.epoch: summary for summary in model.epochs}
        last = model.epochs[-1].epoch if model.epochs else 0
        for number in range(max(self._epoch, last - _MOST_EPOCHS_AT_ONCE) + 1, last + 1):
            if number in epochs:
                announce(epochs[number], model.epsilon)
        recent = _recent_score(model)
        if recent and last > self._epoch:
            log.info("%s", recent)
        self._epoch = last
        if model.verdict.name != self._verdict:
            self._verdict = model.verdict.name
            log.info("%s: %s", *model.verdict)
        rows = sum(checkpoint.position.rows_learned for checkpoint in model.checkpoints)
        lately = recent or f"rolling cost {model.rolling_cost or 0:.6g}"
        self._status(f"{self._verdict}: {rows:,} rows, {lately}")

    def close(self) -> None:
        self._status("")

    def _status(self, line: str) -> None:
        if sys.stderr.isatty():
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)


def _recent_score(model: Published) -> str:
    """The first of a live stream's, which is the loss that it is fitted by."""
    scores, baseline = metrics(model.learner.loss, model.latest_sums())
    first = dict(islice(scores.items(), 1))
    return f"recent {compared(first, baseline)}" if first and model.is_live else ""
