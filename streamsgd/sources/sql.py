"""The result of a SQL query, streamed through SQLAlchemy."""

from collections.abc import Iterator, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from streamsgd.errors import UsageError, printable
from streamsgd.formats.lists import list_cell
from streamsgd.sources.cells import Cells, unmistakable
from streamsgd.sources.files import existing
from streamsgd.sources.source import Source

if TYPE_CHECKING:
    from sqlalchemy import URL

_FETCH_CELLS = 200_000  # each is a Python object for a while
_CONNECT_TIMEOUT_S = 10


def read(source: Source, query: str, cells: Cells) -> Iterator[pl.DataFrame]:
    import sqlalchemy  # slow to import, and most runs read a file

    url = _url(source)
    remedy = "Check the address and the login."
    try:
        with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
            remedy = "Check --query."
            connection.execution_options(stream_results=True, no_parameters=True)
            result = connection.exec_driver_sql(query)
            header = source.column_names(list(result.keys()))
            for rows in result.partitions(_FETCH_CELLS // max(len(header), 1)):
                named = zip(header, zip(*rows, strict=True), strict=True)
                columns = [c for name, values in named for c in _flattened(source, name, values)]
                names = source.column_names([column.name for column in columns])
                yield cells.interpret(pl.DataFrame(dict(zip(names, columns, strict=True))))
    except ImportError as error:
        package = "streamsgd[postgres]" if url.drivername.endswith("+psycopg") else error.name
        raise source.error(f'its driver is missing. Run: pip install "{package}"') from None
    except sqlalchemy.exc.SQLAlchemyError as error:
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0].rstrip(".")
        cause = cause.replace(url.password, "***") if url.password else cause
        raise source.error(f"{printable(cause)}. {remedy}") from None


def _url(source: Source) -> URL:
    from sqlalchemy import URL, exc, make_url

    where = source.location
    try:
        url = make_url(where) if "://" in where else URL.create("sqlite", database=where)
    except exc.ArgumentError, ValueError:
        url = None
    # After a bare @ the rest of a password would pass for the host, and show in the driver's error.
    if url is None or (url.password and where.count("@") > 1 + (url.username or "").count("@")):
        raise UsageError(
            f"{source.name}: write the URL as postgresql://user:password@host:5432/database, "
            "with %40 for an @ in the password."
        )
    if url.drivername in ("postgres", "postgresql"):
        options = {"connect_timeout": str(_CONNECT_TIMEOUT_S), **url.query}
        return url.set(drivername="postgresql+psycopg", query=options)
    if url.get_backend_name() == "sqlite" and url.database and "uri" not in url.query:
        # Left alone, SQLite would create a missing file and obey a DROP TABLE.
        uri = existing(source, url.database).resolve().as_uri()
        return url.set(database=uri, query={"mode": "ro", "uri": "true"})
    return url


def _flattened(source: Source, name: str, values: Sequence[Any]) -> Iterator[pl.Series]:
    kinds = set(map(type, values)) - {type(None)}
    if dict in kinds:
        objects = [value if isinstance(value, dict) else {} for value in values]
        for key in dict.fromkeys(key for fields in objects for key in fields):
            yield from _flattened(source, f"{name}.{key}", [fields.get(key) for fields in objects])
        if len(kinds) > 1:
            others = [None if isinstance(value, dict) else value for value in values]
            yield from _flattened(source, name, others)
    elif kinds == {int} and not (
        whole := pl.Series(name, values, pl.Int64, strict=False)
    ).null_count() > values.count(None):
        yield whole
    elif kinds != {int} and kinds <= {int, float, Decimal}:
        yield pl.Series(name, [None if v is None else float(v) for v in values], pl.Float64)
    else:
        texts = [_as_text(value) for value in values]
        if float in kinds and source.is_numbers(name):
            texts = [unmistakable(str(v)) if type(v) is float else _as_text(v) for v in values]
        yield pl.Series(name, texts, pl.String)


def _as_text(value: object) -> str | None:
    match value:
        case None | str():
            return value
        case bool():
            return str(value).lower()
        case float():
            return np.format_float_positional(value, trim="-")  # as in a column of numbers
        case date() | time():
            return value.isoformat()
        case timedelta():
            return f"PT{value.total_seconds():.15g}S"
        case bytes():
            return value.hex()
        case list():
            return list_cell(value)
    return str(value)
