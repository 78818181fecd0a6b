import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from datetime import date
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

from streamsgd.errors import StreamsgdError
from streamsgd.sources import Source, read

PLAIN = {"n": 1, "ok": "true", "day": "2024-01-31", "sum": 0.1, "at.x": 2.5, "tags": "[]\x1f1"}


def load(location, query=None):
    return pl.concat(read(Source(str(location), query)))


def test_parquet_types_become_plain_columns(tmp_path):
    row = {"n": 1, "ok": True, "day": date(2024, 1, 31), "sum": Decimal("0.1"), "at": {"x": 2.5}}
    pl.DataFrame([row | {"tags": [1]}] * 3000).write_parquet(tmp_path / "t")
    assert load(tmp_path / "t").to_dicts() == [PLAIN] * 3000


def test_json_lines_are_flattened_and_a_fault_names_its_line(tmp_path):
    line = '{"n":1,"ok":true,"day":"2024-01-31","sum":0.1,"at":{"x":2.5},"tags":[1]}\n'
    (tmp_path / "t").write_text(line + " \n" + line)
    assert load(tmp_path / "t").to_dicts() == [PLAIN] * 2
    (tmp_path / "t").write_text(line + "\n" + line[:9])
    with pytest.raises(StreamsgdError, match="line 3"):
        load(tmp_path / "t")


def test_sqlite_is_read_by_path_or_url_and_never_changed(tmp_path):
    path = tmp_path / "my data.db"
    with closing(sqlite3.connect(path)) as database:
        database.executescript("CREATE TABLE t (a, b); INSERT INTO t VALUES (1, 2.5), (2, 'NA')")
    for location in (path, f"sqlite+pysqlite:///{path}"):
        with pytest.raises(StreamsgdError, match="readonly"):
            load(location, "DROP TABLE t")
    with pytest.raises(StreamsgdError, match="--query"):
        load(path)
    for location in (path, f"sqlite:///{path}"):
        assert load(location, "SELECT * FROM t").rows() == [(1, 2.5), (2, None)]


@pytest.fixture(scope="module")
def postgres_url():
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    user = "nobody" if os.name == "posix" and os.geteuid() == 0 else None  # it refuses root
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        if user:
            shutil.chown(home, user)

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=home, user=user, check=True, stdout=subprocess.DEVNULL)

        Path(home, "password").write_text("s3cret")
        run("initdb", "-U", "ann", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {home} -F", "start")
        yield f"postgresql://ann:s3cret@127.0.0.1:{port}/postgres"
        run("pg_ctl", "-m", "immediate", "stop")


def test_postgres_types_become_plain_columns(postgres_url):
    query = """SELECT 1 n, 'a' LIKE 'a%' ok, '2024-01-31'::date AS day, 0.1 sum,
        '{"x": 2.5}'::jsonb AS at, ARRAY[1] tags;"""
    assert load(postgres_url, query).to_dicts() == [PLAIN]


def test_postgres_rows_arrive_before_the_query_has_finished(postgres_url):
    chunks = read(Source(postgres_url, "SELECT 1 / (300000 - n) FROM generate_series(1, 300000) n"))
    assert next(chunks).height
    with pytest.raises(StreamsgdError, match="division by zero"):
        list(chunks)


@pytest.mark.parametrize("login", ["ann:hunter2@{}", "ann:a@hunter2@{}", "ann@{}?password=hunter2"])
def test_a_password_never_shows(postgres_url, login):
    source = Source("postgresql://" + login.format(postgres_url.partition("@")[2]), "SELECT 1")
    with pytest.raises(StreamsgdError, match="password") as refusal:
        list(read(source))
    assert "hunter2" not in f"{refusal.value} {source.name} {source!r}"
