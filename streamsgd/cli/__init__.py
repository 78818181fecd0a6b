"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import logging
import sys
from typing import NoReturn

import typer

from streamsgd.cli import files, models, predict, serve, topics  # noqa: F401 (they register their commands)
from streamsgd.cli.app import app
from streamsgd.cli.logs import set_up_logging
from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.process import prepare_libraries

log = logging.getLogger("streamsgd")


def main() -> NoReturn:
    """Whatever a user can put right ends in one line, and an exit status that tells its kind."""
    set_up_logging()
    prepare_libraries()
    try:
        sys.exit(app(prog_name="streamsgd", standalone_mode=False) or 0)
    except UsageError as error:
        _fail(str(error), 2)
    except StreamsgdError as error:
        _fail(str(error), 1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.", 1)
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        _fail(" ".join(error.format_message().split()), error.exit_code)


def _fail(message: str, status: int) -> NoReturn:
    log.error("%s", message)
    sys.exit(status)
