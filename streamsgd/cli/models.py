"""Commands on a model that is in Kafka."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from streamsgd.cli.app import command
from streamsgd.cli.options import Json, KafkaOptions, OutputOptions, Topic, check_writable
from streamsgd.errors import UsageError

log = logging.getLogger("streamsgd")


@command
def show(topic: Topic, kafka: KafkaOptions, output: OutputOptions) -> None:
    """Print the latest model."""
    from streamsgd.cli.display import deliver
    from streamsgd.store.following import curves_of, latest_model

    topics = kafka.topics(topic)
    deliver(latest_model(topics), curves_of(topics) if output.plot else None, output)


@command
def export(
    topic: Topic,
    kafka: KafkaOptions,
    output: Annotated[Path, Option("--output", "-o", help="The JSON file to write.")],
) -> None:
    """Save the latest model as one JSON file."""
    from streamsgd.model.export import export_of, require_rows
    from streamsgd.store.following import latest_model

    check_writable(output)
    exported = export_of(require_rows(latest_model(kafka.topics(topic))))
    exported.save(output)
    log.info("Saved version %s to %s.", exported.model_version, output)


@command
def history(topic: Topic, kafka: KafkaOptions, json: Json = False) -> None:
    """List a model's earlier versions, oldest first."""
    from streamsgd.cli.display import print_json, print_lines, table
    from streamsgd.store.history import versions

    entries = versions(kafka.topics(topic))
    if json:
        print_json([entry.model_dump(mode="json") for entry in entries])
        return
    rows = (
        [
            e.model_version,
            f"{e.time:%Y-%m-%d %H:%M:%S}",
            f"{e.rows_learned:,}",
            f"{e.rolling_cost or 0:.6g}",
        ]
        for e in entries
    )
    print_lines(table(["version", "time (UTC)", "rows learned", "rolling cost"], rows))


@command
def rollback(
    topic: Topic,
    to: Annotated[str, Option(help="The version to return to.", metavar="VERSION")],
    kafka: KafkaOptions,
    skip: Annotated[bool, Option("--skip", help="Leave out all messages since.")] = False,
    relearn: Annotated[bool, Option("--relearn", help="Learn them again.")] = False,
) -> None:
    """Return to an earlier version. Rolling back to the one it replaced undoes it."""
    from streamsgd.engine.version import Version
    from streamsgd.store.rollback import roll_back

    if skip == relearn:
        raise UsageError(
            "Say what to do with the messages since that version: --skip or --relearn."
        )
    version = Version.parse(to)
    outcome = roll_back(kafka.topics(topic), version, skip)
    if outcome.is_applied:
        log.info("Rolled back to %s.", version)
    else:
        log.info("The rollback to %s is recorded, and `streamsgd learn` will apply it.", version)
    if outcome.replaced:
        log.info("To undo it, roll back with --to %s --relearn.", outcome.replaced)
