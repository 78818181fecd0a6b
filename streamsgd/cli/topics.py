"""Commands that each play one part on a Kafka cluster."""

import logging
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from streamsgd.cli.app import command, stop_on_signal
from streamsgd.cli.files import exit_by_verdict
from streamsgd.cli.options import (
    Epsilon,
    FileOptions,
    KafkaOptions,
    LabelOptions,
    MaxEpochs,
    ModelOptions,
    OutputOptions,
    ScheduleOptions,
    Topic,
)
from streamsgd.cli.serve import LOOPBACK
from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.process import prepare_process

log = logging.getLogger("streamsgd")


@command
def replay(
    file: FileOptions,
    topic: Topic,
    schedule: ScheduleOptions,
    kafka: KafkaOptions,
    until_converged: Annotated[
        bool, Option("--until-converged", help="Send epochs until a learner's verdict.")
    ] = False,
) -> None:
    """Send a file to a topic as shuffled messages, one for each row."""
    from streamsgd_producer.dataset import Dataset
    from streamsgd_producer.replay import Replay

    prepare_process()
    if until_converged and schedule.epochs:
        raise UsageError("Give --epochs or --until-converged, not both.")
    if not until_converged and schedule.epochs is None:
        schedule = replace(schedule, epochs=1)
    epochs, topics = schedule.schedule(), kafka.topics(topic)
    with Dataset.of(file.source()) as dataset:
        sending, stop = Replay(dataset, topics, epochs), stop_on_signal()
        model = sending.run(stop)
    if stop.is_set():
        raise StreamsgdError("The replay was stopped. The same command resumes it.")
    log.info("Sent %d epochs of %s rows to %s.", sending.epochs_sent, f"{dataset.rows:,}", topic)
    if model:
        log.info("%s. %s", *model.verdict)
        exit_by_verdict(model, awaited=True)


@command
def learn(
    topic: Topic,
    model: ModelOptions,
    join: LabelOptions,
    kafka: KafkaOptions,
    until_idle: Annotated[bool, Option("--until-idle", help="Exit once caught up.")] = False,
    accept_gap: Annotated[
        bool, Option("--accept-gap", help="Go on although messages were deleted unlearned.")
    ] = False,
    checkpoint_interval: Annotated[
        float, Option(min=0, max=30, help="Seconds between checkpoints.")
    ] = 0.25,
    metrics_port: Annotated[
        int | None, Option(min=0, max=65535, help="Answer /metrics and /healthz here.")
    ] = None,
    metrics_host: Annotated[str, Option(help="The address of --metrics-port.")] = LOOPBACK,
) -> None:
    """Learn a topic, one update for each message, and checkpoint to Kafka."""
    stop = stop_on_signal()  # before the slow imports, so that an early SIGTERM is a clean exit
    from streamsgd.services import learner as service

    prepare_process()
    job = service.LearnerJob(
        kafka.topics(topic),
        model.settings(**asdict(join)),
        until_idle,
        accept_gap,
        checkpoint_interval,
    )
    status = service.Status()
    with ExitStack() as ports:
        if metrics_port is not None:
            from streamsgd.web.learner_port import learner_port

            url = ports.enter_context(learner_port(status, metrics_host, metrics_port))
            log.info("Metrics are at %s/metrics.", url)
        service.learn(job, stop, status)


@command
def monitor(
    topic: Topic,
    kafka: KafkaOptions,
    output: OutputOptions,
    epsilon: Epsilon = None,
    max_epochs: MaxEpochs = None,
    follow: Annotated[bool, Option("--follow", help="Keep watching after a verdict.")] = False,
) -> None:
    """Follow a model's cost and drift, until a verdict."""
    stop = stop_on_signal()
    from streamsgd.cli.display import deliver
    from streamsgd.cli.watching import Watching
    from streamsgd.services.monitor import Monitor
    from streamsgd.store.following import no_model

    topics = kafka.topics(topic)
    watcher = Monitor(topics, epsilon, max_epochs, follow)
    with closing(Watching()) as watching:
        watcher.run(stop, watching.show)
    if watcher.model is None:
        raise no_model(topics)
    deliver(watcher.model, watcher.curves, output)
    exit_by_verdict(watcher.model, awaited=not follow)


@command
def broker(
    port: Annotated[int, Option(min=1, max=65535, help="On loopback.")] = 9092,
    dir: Annotated[Path | None, Option(help="For its data.  [default: a temporary folder]")] = None,
) -> None:
    """Run a local Apache Kafka in the foreground. It needs no Java of yours."""
    from streamsgd.services.broker import LocalBroker

    with LocalBroker(port, dir, long_lived=True) as local:
        log.info("Apache Kafka is ready on %s. Ctrl-C stops it.", local.bootstrap_servers)
        local.wait(stop_on_signal())
