"""POST /predict against FastAPI with River: real servers, and one client with open connections.

By default our answers hold intervals. The peer's have none, so ours are timed both ways.
"""

import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import orjson

from benchmarks.contest import Measured
from benchmarks.data import WIDTHS, counted, table

_LEARNED_ROWS = 1000
_CONNECTIONS = 4
_RUN_S, _WARM_UP_S = 0.3, 0.08
_OUR_PATHS = {"with intervals": "/predict", "without": "/predict?intervals=false"}
_STREAMSGD = [sys.executable, "-m", "streamsgd"]


def measure(repeats: int) -> list[Measured]:
    return [measured for features in WIDTHS for measured in _cases(features, repeats)]


def _cases(features: int, repeats: int) -> Iterator[Measured]:
    learned = table(_LEARNED_ROWS, features)
    with tempfile.TemporaryDirectory() as folder:
        data, model = Path(folder, "rows.csv"), Path(folder, "model.json")
        learned.write_csv(data)
        fit = [*_STREAMSGD, "fit", str(data), "--target", "y", "-o", str(model)]
        subprocess.run(fit, check=True, capture_output=True)
        with (
            _server([*_STREAMSGD, "serve", "--model", str(model), "--port", "0"]) as ours,
            _server([sys.executable, "-m", "benchmarks.serving", str(features)]) as peer,
        ):
            for rows in (1, 100):
                records = learned.drop("y").head(rows).to_dicts()
                body = orjson.dumps(records if rows > 1 else records[0])
                _requests_a_second(ours, "/predict", body, _WARM_UP_S)
                paths = ["/each", "/frame"] * 2  # the peer gets the quicker of its two ways
                path = max(paths, key=lambda p: _requests_a_second(peer, p, body, _WARM_UP_S))
                asked = [*((ours, own) for own in _OUR_PATHS.values()), (peer, path)]
                runs = [
                    [rows * _requests_a_second(*where, body, _RUN_S) for where in asked]
                    for _ in range(repeats)
                ]
                *rates, theirs = map(list, zip(*runs, strict=True))
                case = f"POST /predict, {rows} row{'s' * (rows > 1)}, {counted(features)}"
                for variant, own in zip(_OUR_PATHS, rates, strict=True):
                    yield f"{case}, {variant}", "FastAPI with River", own, theirs


@contextmanager
def _server(command: list[str]) -> Iterator[int]:
    """The port that the command names on standard error."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            found = (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in process.stderr)
            yield int(next(filter(None, found))[1])
        finally:
            process.kill()


def _requests_a_second(port: int, path: str, body: bytes, duration_s: float) -> float:
    """On bare sockets, since an HTTP library would take longer than the servers do."""
    request = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    ).encode() + body
    with ExitStack() as closing:
        connections = [
            closing.enter_context(socket.create_connection(("127.0.0.1", port)))
            for _ in range(_CONNECTIONS)
        ]
        for connection in connections:
            connection.sendall(request)
        answered, began_s = 0, time.perf_counter()
        while (elapsed_s := time.perf_counter() - began_s) < duration_s:
            for connection in connections:
                _await_answer(connection)
                connection.sendall(request)
            answered += len(connections)
        for connection in connections:
            _await_answer(connection)
    return answered / elapsed_s


def _await_answer(connection: socket.socket) -> None:
    received = b""
    while not received.endswith(b"}"):
        part = connection.recv(1 << 16)
        received += part
        assert part and received.startswith(b"HTTP/1.1 200"), received


def _serve_river(features: int) -> None:
    """At its best: orjson, no pydantic, no thread pool, no access log and no pipeline."""
    import pandas as pd
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from river import linear_model, preprocessing

    scaler, model = preprocessing.StandardScaler(), linear_model.LinearRegression()
    for x in table(_LEARNED_ROWS, features).to_dicts():
        y = x.pop("y")
        scaler.learn_one(x)
        model.learn_one(scaler.transform_one(x), y)
    app = FastAPI()

    async def records_of(request: Request) -> list[dict[str, float]]:
        sent = orjson.loads(await request.body())
        return sent if isinstance(sent, list) else [sent]

    def answer(predictions: list[float]) -> Response:
        body = orjson.dumps({"predictions": predictions, "model_version": "1"})
        return Response(body, media_type="application/json")

    @app.post("/each")
    async def each(request: Request) -> Response:
        records = await records_of(request)
        return answer([model.predict_one(scaler.transform_one(x)) for x in records])

    @app.post("/frame")
    async def frame(request: Request) -> Response:
        scaled = scaler.transform_many(pd.DataFrame(await records_of(request)))
        return answer(model.predict_many(scaled).tolist())

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False)).run([listener])


if __name__ == "__main__":
    _serve_river(int(sys.argv[1]))
