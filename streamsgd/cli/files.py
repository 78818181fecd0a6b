"""Commands that learn a file from start to verdict."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import typer

from streamsgd.cli.app import NOT_CONVERGED, command, stop_on_signal
from streamsgd.cli.options import (
    FileOptions,
    Json,
    KafkaOptions,
    ModelOptions,
    OutputOptions,
    ScheduleOptions,
)
from streamsgd.cli.serve import lasting_dashboard_of
from streamsgd.errors import UsageError
from streamsgd.process import prepare_process

if TYPE_CHECKING:
    from streamsgd.engine.settings import Settings
    from streamsgd.model.published import Published
    from streamsgd_producer.dataset import Dataset

log = logging.getLogger("streamsgd")


@dataclass
class RunOptions:
    topic: Annotated[str | None, typer.Option(help="A new topic.  [default: a fresh name]")] = None
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Watch it in the browser, until Ctrl-C.")
    ] = False


@command
def demo(
    schedule: ScheduleOptions,
    kafka: KafkaOptions,
    where: RunOptions,
    output: OutputOptions,
    alpha: Annotated[float, typer.Option(help="The learning rate.")] = 0.0001,
    epsilon: Annotated[float, typer.Option(help="The largest drift that converges.")] = 0.0001,
    live: Annotated[
        bool, typer.Option("--live", help="Learn from orders and their late labels, until Ctrl-C.")
    ] = False,
) -> None:
    """Watch plain SGD learn weight from height, through Kafka; or with --live, a live stream."""
    if live:
        from streamsgd.cli.live_demo import run_live

        if output != OutputOptions() or schedule != ScheduleOptions():
            raise UsageError("--live has no epochs and no final report. Leave their options out.")
        run_live(kafka, where.topic)
        return
    from streamsgd_producer.dataset import Dataset
    from streamsgd_producer.demo import heights_and_weights

    settings = ModelOptions(target="weight", alpha=alpha, epsilon=epsilon).settings()
    with Dataset([heights_and_weights()]) as dataset:
        _run(dataset, settings, schedule, kafka, where, output)


@command
def run(
    file: FileOptions,
    model: ModelOptions,
    schedule: ScheduleOptions,
    kafka: KafkaOptions,
    where: RunOptions,
    output: OutputOptions,
) -> None:
    """Replay, learn and monitor a file through Kafka, until a verdict.

    Without --bootstrap-servers it starts a local broker, and stops it afterwards.
    """
    settings = model.settings()
    schedule.schedule()
    output.check_spares(file)
    with _dataset(file, settings) as dataset:
        _run(dataset, settings, schedule, kafka, where, output)


@command
def fit(
    file: FileOptions, model: ModelOptions, schedule: ScheduleOptions, output: OutputOptions
) -> None:
    """Learn a file with no broker, to the same bits as `run`."""
    from streamsgd.cli.display import announce, deliver
    from streamsgd.services.fit import Fitting

    settings, epochs = model.settings(), schedule.schedule()
    output.check_spares(file)
    with _dataset(file, settings) as dataset:
        fitting = Fitting(dataset, settings, epochs)
        for learned in fitting:
            announce(learned.epochs[-1], learned.epsilon)
    for reason in fitting.rejections:
        log.warning("Rejected: %s.", reason)
    deliver(learned, fitting.curves, output)
    exit_by_verdict(learned, awaited=not epochs.epochs)


@command
def tune(
    file: FileOptions,
    model: ModelOptions,
    schedule: ScheduleOptions,
    alphas: Annotated[
        str, typer.Option(help="The rates to try.")
    ] = "0.1,0.01,0.001,0.0001,0.00001",
    json: Json = False,
) -> None:
    """Try plain SGD at several alphas, and name the best."""
    from streamsgd.cli.display import print_json, print_lines, table
    from streamsgd.services.tune import tuned

    try:
        rates = [*map(float, alphas.split(","))] if model.alpha is None else [model.alpha]
    except ValueError:
        raise UsageError("--alphas takes numbers with commas between them.") from None
    candidates = [replace(model, alpha=rate).settings() for rate in rates]
    with _dataset(file, candidates[0]) as dataset:
        result = tuned(dataset, candidates, schedule.schedule())
    if json:
        print_json(result.model_dump(mode="json"))
    else:
        rows = ([f"{t.alpha:g}", t.verdict, str(t.epochs), f"{t.cost:.6g}"] for t in result.trials)
        print_lines([*table(["alpha", "verdict", "epochs", "final cost"], rows), "", result.advice])
    if result.best_alpha is None:
        raise typer.Exit(NOT_CONVERGED)


def exit_by_verdict(model: Published, awaited: bool) -> None:
    if awaited and model.verdict.name != "converged":
        raise typer.Exit(NOT_CONVERGED)


def _dataset(file: FileOptions, settings: Settings) -> Dataset:
    from streamsgd_producer.dataset import Dataset

    prepare_process()
    return Dataset.of(file.source(tuple(name for _, name in settings.mentioned())))


def _run(
    dataset: Dataset,
    settings: Settings,
    schedule: ScheduleOptions,
    kafka: KafkaOptions,
    where: RunOptions,
    output: OutputOptions,
) -> None:
    from streamsgd.cli.display import announce, deliver
    from streamsgd.services.fit import check_learnable
    from streamsgd.services.run import fresh_topic, run_through_kafka
    from streamsgd.store.following import curves_of

    epochs = schedule.schedule()
    check_learnable(dataset, settings)
    prepare_process()
    with ExitStack() as closing:
        topics = kafka.or_local(closing).topics(where.topic or fresh_topic())
        if where.dashboard:
            closing.enter_context(lasting_dashboard_of(topics))
        model = run_through_kafka(
            dataset, settings, epochs, topics, stop_on_signal(),
            on_epoch=lambda learned: announce(learned.epochs[-1], learned.epsilon),
        )  # fmt: skip
        deliver(model, curves_of(topics) if output.plot else None, output)
    exit_by_verdict(model, awaited=not epochs.epochs)
