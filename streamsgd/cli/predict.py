"""The command that scores a file, or one topic into another."""

import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from streamsgd.cli.app import command, stop_on_signal
from streamsgd.cli.options import FileOptions, KafkaOptions
from streamsgd.errors import UsageError
from streamsgd.formats.names import names_in

if TYPE_CHECKING:
    from streamsgd.model.predictor import Predictor

log = logging.getLogger("streamsgd")


@dataclass
class OptionalFile(FileOptions):
    file: Annotated[
        str, Argument(help="The rows to score, in any form that `fit` reads.", show_default=False)
    ] = ""


@dataclass
class PredictOptions:
    model: Annotated[Path | None, Option(help="A file from `export` or -o.")] = None
    topic: Annotated[str | None, Option(help="Use the live model of this input topic.")] = None
    intervals: Annotated[bool, Option("--intervals", help="Add 95% intervals.")] = False
    explain: Annotated[
        bool, Option("--explain", help="Add what each column and cross contributes to the score.")
    ] = False
    impute: Annotated[
        bool, Option("--impute", help="Use the mean for a feature that learning always had.")
    ] = False
    keep: Annotated[
        str,
        Option(
            help="Copy these fields into each answer. Of a file, write only these columns.",
            metavar="A,B",
            show_default=False,
        ),
    ] = ""
    from_topic: Annotated[str | None, Option(help="Score this topic, and not a file.")] = None
    to_topic: Annotated[str | None, Option(help="Where its predictions go.")] = None
    until_idle: Annotated[bool, Option("--until-idle", help="Exit once caught up.")] = False

    @property
    def kept(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names_in(self.keep)))


@command
def predict(file: OptionalFile, options: PredictOptions, kafka: KafkaOptions) -> None:
    """Score a file to CSV on standard output, or one topic into another."""
    if bool(options.model) == bool(options.topic):
        raise UsageError("Name one model: --model FILE, or --topic T for the live one.")
    if file.file and not (options.from_topic or options.to_topic):
        _score_file(file, _predictor(options, kafka), options)
    elif options.from_topic and options.to_topic and not file.file:
        _score_topic(options.from_topic, options.to_topic, options, kafka)
    else:
        raise UsageError("Say what to score: a FILE, or else --from-topic IN --to-topic OUT.")


def _predictor(options: PredictOptions, kafka: KafkaOptions) -> Predictor:
    from streamsgd.model.export import Export, export_of, require_rows
    from streamsgd.model.predictor import Predictor

    if options.model:
        export = Export.load(options.model)
    else:
        from streamsgd.store.following import latest_model

        model = require_rows(latest_model(kafka.topics(options.topic or "")))
        export = export_of(model, with_state=False, with_intervals=options.intervals)
    if options.intervals and export.classes:
        raise UsageError("There are no --intervals for more than two classes. Leave it out.")
    if options.intervals and not export.uncertainty:
        log.warning("This model does not know its uncertainty, so the intervals are empty.")
    return Predictor(export)


def _score_file(file: FileOptions, predictor: Predictor, options: PredictOptions) -> None:
    from streamsgd.model.scored import as_csv

    try:
        asked = options.intervals, options.impute, options.explain, options.kept
        for text in as_csv(file.source(), predictor, *asked):
            sys.stdout.buffer.write(text.encode())
            sys.stdout.buffer.flush()
    except BrokenPipeError:  # the reader has all it wants; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _score_topic(source: str, to: str, options: PredictOptions, kafka: KafkaOptions) -> None:
    from streamsgd.process import prepare_process
    from streamsgd.services.scorer import Scorer, ScorerJob

    model = kafka.topics(options.topic) if options.topic else _predictor(options, kafka)
    asked = options.intervals, options.impute, options.until_idle, options.explain, options.kept
    job = ScorerJob(kafka.topics(source), to, model, *asked)
    prepare_process()
    if done := Scorer(job).run(stop_on_signal()):
        scored, rejected = f"{done.rows_scored:,}", f"{done.rows_rejected:,}"
        log.info("In all, %s messages are scored and %s rejected.", scored, rejected)
