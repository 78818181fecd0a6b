"""The monitor's view: a line for each epoch and verdict, and on a terminal a live status."""

import logging
import math
import shutil
import sys
import time
from itertools import islice

from streamsgd.cli.display import announce, compared, joined
from streamsgd.engine.progress import Curves
from streamsgd.learning.metrics import metrics
from streamsgd.model.joins import JoinReport, join_report
from streamsgd.model.published import Published

log = logging.getLogger("streamsgd")

_MOST_EPOCHS_AT_ONCE = 50
_TELL_OF_LABELS_S = 60.0
_CLEAR_LINE = "\r\x1b[K"


class Watching:
    def __init__(self) -> None:
        self._epoch = 0
        self._verdict = "learning"
        self._was_silent, self._told_s = False, -math.inf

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
        waiting = ""
        if join := join_report(model.checkpoints):
            self._tell_of(join)
            waiting = f" {join.rows_waiting:,} waiting{' (NO LABELS COME)' * join.is_silent},"
        self._status(f"{self._verdict}: {rows:,} rows,{waiting} {lately}")

    def _tell_of(self, join: JoinReport) -> None:
        if self._was_silent and not join.is_silent:
            log.info("Labels are coming to %s again.", join.topic)
        if (
            join.is_silent != self._was_silent
            or time.monotonic() > self._told_s + _TELL_OF_LABELS_S
        ):
            self._was_silent, self._told_s = join.is_silent, time.monotonic()
            log.info("%s", joined(join))
            for advice in join.advice:
                log.warning("%s", advice)

    def close(self) -> None:
        self._status("")

    def _status(self, line: str) -> None:
        if sys.stderr.isatty():
            line = line[: shutil.get_terminal_size().columns - 1]  # a wrapped one can't be cleared
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)


def _recent_score(model: Published) -> str:
    """The first of a live stream's, which is the loss that it is fitted by."""
    scores, baseline = metrics(model.learner.loss, model.latest_sums())
    first = dict(islice(scores.items(), 1))
    return f"recent {compared(first, baseline)}" if first and model.is_live else ""
