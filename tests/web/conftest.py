from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from tests.support.clients import produce
from tests.web.processes import ESCAPES, FORMULA, SCRIPT, Running, finished

TOKEN = "a-secret-of-some-length"


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """A logistic model of a number in metres, one in millimetres, and a category."""
    folder, random, rows = tmp_path_factory.mktemp("model"), np.random.default_rng(0), 2000
    metres, millimetres = random.normal(size=rows), 1000 * random.normal(size=rows)
    zone = random.choice(["north", "south"], rows)
    score = metres + 0.002 * millimetres + 0.3 * (zone == "south") + random.logistic(size=rows)
    table = {"metres": metres, "millimetres": millimetres, "zone": zone}
    pl.DataFrame(table | {"late": np.where(score > 0, "yes", "no")}).write_csv(folder / "in.csv")
    fitted = finished("fit", folder / "in.csv", "--target", "late", "-o", folder / "model.json")
    assert fitted.returncode == 0, fitted.stderr
    return folder / "model.json"


@pytest.fixture(scope="session")
def file_server(model_file):
    """Behind a token, which its client sends."""
    options = "--model", model_file, "--port", 0, "--log-format", "json"
    with Running("serve", *options, env={"STREAMSGD_TOKEN": TOKEN}) as server:
        server.token = TOKEN
        server.http.headers["Authorization"] = f"Bearer {TOKEN}"
        yield server


@pytest.fixture(scope="session")
def hostile(bootstrap_servers):
    """A learner and a server, on a topic whose names and values try to be more than text."""
    topic, random = "hostile-names", np.random.default_rng(0)
    names, target = [SCRIPT, FORMULA, ESCAPES], f'{SCRIPT}"\n{ESCAPES}'
    values = random.normal(size=(1500, 3)).tolist()
    rows = [dict(zip(names, x, strict=True)) | {target: sum(x) + random.normal()} for x in values]
    produce(bootstrap_servers, topic, [*rows, rows[0] | {ESCAPES: SCRIPT}, b"<img src=x>\xff"])
    place = "--topic", topic, "--bootstrap-servers", bootstrap_servers
    learning = "--target", target, "--epoch-size", 500, "--metrics-port", 0
    with (
        Running("learn", *place, *learning) as learner,
        Running("serve", *place, "--port", 0) as server,
    ):
        server.has_version("g0-1502")
        yield SimpleNamespace(learner=learner, server=server, place=place)
