"""Options that several commands share, and the settings that they stand for."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from typer import Argument, Option

from streamsgd.errors import UsageError

if TYPE_CHECKING:
    from streamsgd.engine.settings import Settings
    from streamsgd.sources import Source
    from streamsgd.store.topics import Topics
    from streamsgd_producer.dataset import Schedule

log = logging.getLogger("streamsgd")


def _names(help: str) -> Any:
    return Option(help=help, metavar="A,B")


Topic = Annotated[str, Option(help="The input topic.")]
Json = Annotated[bool, Option("--json", help="Print JSON on standard output.")]
Epsilon = Annotated[float | None, Option(help="Converged when an epoch's drift is not above this.")]
MaxEpochs = Annotated[
    int | None, Option(help="Give up after so many.  [default: 40; quantile: 200]")
]


@dataclass
class FileOptions:
    file: Annotated[
        str,
        Argument(
            help="Delimited text, JSON lines or Parquet; - for standard input; or a database URL."
        ),
    ]
    query: Annotated[str | None, Option(help="The SQL to run, when FILE is a database.")] = None
    separator: Annotated[str | None, Option(help="Between columns, if not detected.")] = None
    decimal: Annotated[str | None, Option(help="The decimal mark, if ambiguous.")] = None
    header: Annotated[bool | None, Option(help="Whether a row names the columns.")] = None
    encoding: Annotated[str, Option(help="Of the text.")] = "utf-8"

    def source(self, expected: tuple[str, ...] = ()) -> Source:
        from streamsgd.sources import Source

        options = asdict(self)
        return Source(location=options.pop("file"), expected=expected, **options)


@dataclass
class ModelOptions:
    target: Annotated[str, Option(help="The column to predict.")]
    features: Annotated[str | None, _names("Learn from these columns only.")] = None
    ignore: Annotated[str | None, _names("Leave these columns out.")] = None
    categorical: Annotated[str | None, _names("Learn these as categories.")] = None
    numeric: Annotated[str | None, _names("Learn these as numbers.")] = None
    weight: Annotated[str | None, Option(help="The column of row weights.")] = None
    terms: Annotated[
        str | None,
        Option(help="auto: choose curves, crosses, times and words. Or a report's `terms`."),
    ] = None
    timezone: Annotated[
        str | None, Option(help="For hours and weekdays.  [default: each time's own offset]")
    ] = None
    loss: Annotated[
        Literal["squared", "logistic", "poisson", "huber", "quantile"] | None,
        Option(help="[default: logistic for two values or for text, else squared]"),
    ] = None
    quantile: Annotated[float | None, Option(help="For the quantile loss.  [default: 0.5]")] = None
    optimizer: Annotated[
        Literal["second-order", "sgd", "adaptive"] | None, Option(help="[default: second-order]")
    ] = None
    alpha: Annotated[float | None, Option(help="The learning rate; selects plain sgd.")] = None
    schedule: Annotated[
        Literal["constant", "inverse-sqrt", "inverse"], Option(help="How sgd's rate decays.")
    ] = "constant"
    average: Annotated[bool, Option("--average", help="Serve the average of sgd's thetas.")] = False
    l1: Annotated[float, Option(help="Lasso penalty, on the summed loss.")] = 0.0
    l2: Annotated[float | None, Option(help="Ridge.  [default: 0.01 for logistic and poisson]")] = (
        None
    )
    standardize: Annotated[bool, Option(help="Scale numbers to mean 0 and deviation 1.")] = True
    forgetting: Annotated[
        Literal["auto", "never"], Option(help="Whether a live model follows a change in the data.")
    ] = "auto"
    epsilon: Epsilon = None
    epoch_size: Annotated[int, Option(help="Messages in a live partition's epoch.")] = 10_000
    window: Annotated[int, Option(help="Rows in the rolling cost.")] = 1000
    max_terms: Annotated[
        int | None, Option(help="Past this the adaptive optimizer takes over.")
    ] = None
    max_categories: Annotated[int, Option(help="Past this a column is hashed.")] = 10_000
    updates: Annotated[
        Literal["learn", "skip"] | None, Option(help="For Debezium updates that have no `before`.")
    ] = None

    def settings(self, **more: object) -> Settings:
        from streamsgd.engine.settings import Settings, validated

        return validated(Settings, asdict(self) | more)


@dataclass
class LabelOptions:
    labels: Annotated[
        str | None, Option(help="The topic of labels that come later.", metavar="TOPIC")
    ] = None
    key: Annotated[
        str | None,
        Option(help="The field that joins them.  [default: the messages' keys]", metavar="FIELD"),
    ] = None
    wait: Annotated[
        str | None, Option(help="The longest that a label may take, such as 30m.", metavar="TIME")
    ] = None
    default_label: Annotated[
        str | None, Option(help="The target of a row that gets no label.  [default: skip the row]")
    ] = None
    event_label: Annotated[str | None, Option(help="The target of a label that has none.")] = None
    label_if: Annotated[
        str | None, Option(help="Only such messages are labels.", metavar="FIELD=VALUE")
    ] = None


@dataclass
class ScheduleOptions:
    epochs: Annotated[int | None, Option(help="Exactly so many epochs.")] = None
    max_epochs: MaxEpochs = None
    seed: Annotated[int, Option(help="Of the shuffle.")] = 0
    shuffle: Annotated[Literal["once", "each-epoch", "never"], Option(help="The rows.")] = "once"
    partitions: Annotated[int | None, Option(help="Of the input topic.  [default: 1]")] = None

    def schedule(self) -> Schedule:
        from streamsgd.engine.settings import validated
        from streamsgd_producer.dataset import Schedule

        return validated(Schedule, asdict(self))


@dataclass
class KafkaOptions:
    bootstrap_servers: Annotated[
        str | None, Option(help="Brokers.  [default: localhost:9092]", metavar="HOST:PORT")
    ] = None
    kafka_config: Annotated[Path | None, Option(help="A file of Kafka client properties.")] = None
    schema_registry: Annotated[str | None, Option(help="For Avro.", metavar="URL")] = None
    name: Annotated[
        str | None, Option(help="The prefix of the model's own topics.  [default: TOPIC.streamsgd]")
    ] = None

    def topics(self, topic: str) -> Topics:
        from streamsgd.kafka.connection import Connection
        from streamsgd.store.topics import Topics

        connection = Connection.load(self.bootstrap_servers, self.kafka_config)
        return Topics(connection, topic, self.name, self.schema_registry)

    def or_local(self, closing: ExitStack) -> Self:
        """If no cluster is named, start a broker until `closing` ends."""
        from streamsgd.services.broker import LocalBroker

        if self.bootstrap_servers or self.kafka_config:
            return self
        broker = closing.enter_context(LocalBroker())
        log.info("Started Apache Kafka on %s.", broker.bootstrap_servers)
        return replace(self, bootstrap_servers=broker.bootstrap_servers)


@dataclass
class OutputOptions:
    json: Json = False
    plot: Annotated[Path | None, Option(help="Draw cost and drift to this PNG or SVG file.")] = None
    output: Annotated[Path | None, Option("--output", "-o", help="Save the model here.")] = None

    def __post_init__(self) -> None:
        """Find out before the work, and not after it, that its result can't be saved."""
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg"):
            raise UsageError(f"--plot {self.plot}: the name must end in .png or .svg.")
        for path in filter(None, (self.plot, self.output)):
            check_writable(path)

    def check_spares(self, file: FileOptions) -> None:
        for path in filter(None, (self.plot, self.output)):
            with suppress(OSError, RuntimeError):  # one of them is no file
                if path.samefile(Path(file.file).expanduser()):
                    raise UsageError(f"{path} is the data, and would be lost. Name another file.")


def check_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"{path} can't be written: name a file in a folder that exists.")
