"""The application, and how commands share options."""

import dataclasses
import inspect
import signal
import threading
import tomllib
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from streamsgd import __version__
from streamsgd.cli.logs import set_up_logging
from streamsgd.cli.parsing import Command
from streamsgd.errors import UsageError, quoted, suggestion

NOT_CONVERGED = 3

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_known_options: set[str] = set()


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """An online learner on Apache Kafka. Try `streamsgd demo`.

    Any option can also come from a STREAMSGD_* variable, or from the TOML file of --config.
    """
    if version or not context.invoked_subcommand:
        print(f"streamsgd {__version__}" if version else context.get_help())
        raise typer.Exit


def _read_config(context: typer.Context, path: Path | None) -> None:
    if path is None:
        return
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{path} is not TOML: {error}.") from None
    context.default_map = {}
    for key, value in entries.items():
        name = key.lower().replace("-", "_")
        if name not in _known_options:
            raise UsageError(
                f"{path}: there is no option {quoted(key)}. {suggestion(name, _known_options)}"
            )
        context.default_map[name] = ",".join(map(str, value)) if isinstance(value, list) else value


@dataclasses.dataclass
class _Everywhere:
    config: Annotated[
        Path | None,
        typer.Option(help="A TOML file of options.", is_eager=True, callback=_read_config),
    ] = None
    log_format: Annotated[Literal["text", "json"], typer.Option(help="Of standard error.")] = "text"


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Register a command. A parameter whose type is a dataclass stands for its fields."""
    parameters = inspect.signature(function).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [
        field.replace(kind=field.KEYWORD_ONLY)
        for parameter in parameters
        for field in (fields[parameter.name].values() if parameter.name in groups else [parameter])
    ]
    flat += [
        p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(_Everywhere).parameters.values()
    ]
    for parameter in flat:
        info = parameter.annotation.__metadata__[0]
        if isinstance(info, typer.models.OptionInfo):
            info.envvar, info.show_envvar = f"STREAMSGD_{parameter.name.upper()}", False
            _known_options.add(parameter.name)

    @wraps(function)
    def run(config: Path | None, log_format: str, **values: Any) -> None:
        set_up_logging(as_json=log_format == "json")
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        function(**values)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return app.command(cls=Command)(run)


def stop_on_signal() -> threading.Event:
    """An event that SIGTERM or Ctrl-C sets. A second one ends the process at once."""
    stop = threading.Event()

    def handle(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=stop.set).start()  # this thread may be holding the event's lock

    signal.signal(signal.SIGTERM, handle)
    signal.signal(signal.SIGINT, handle)
    return stop
