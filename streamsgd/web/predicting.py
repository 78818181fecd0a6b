"""POST /predict. It is the hot route, so it is bare ASGI: a framework would take longer than it."""

import time
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import orjson
from starlette.types import Receive, Scope, Send

from streamsgd.errors import quoted
from streamsgd.model.predictor import Predictor
from streamsgd.model.scorer import PredictionError
from streamsgd.web.answers import RefusedError, encoded, served_by
from streamsgd.web.feed import Feed
from streamsgd.web.serving_metrics import ServingMetrics

MAX_BODY_BYTES = 4 << 20
MAX_ROWS, MAX_CONTRIBUTIONS = 10_000, 1_000_000
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class _Query(NamedTuple):
    impute: bool = False
    intervals: bool = True
    explain: bool = False


class Predicting:
    def __init__(self, feed: Feed, metrics: ServingMetrics) -> None:
        self._feed, self._metrics = feed, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began_s = time.perf_counter()
        try:
            answer = self._answer(await _body(receive), scope["query_string"])
        except RefusedError as refusal:
            self._metrics.count(refusal.response.status_code, 0, time.perf_counter() - began_s)
            return await refusal.response(scope, receive, send)
        body = encoded(answer)
        self._metrics.count(200, len(answer["predictions"]), time.perf_counter() - began_s)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return await send({"type": "http.response.body", "body": body})

    def _answer(self, body: bytearray, query_string: bytes) -> dict[str, Any]:
        records, query, served = _records(body), _query(query_string), served_by(self._feed)
        if query.explain and len(records) > (most := _most_explained(served.predictor)):
            raise RefusedError(413, f"This model explains at most {most:,} rows at a time.")
        try:
            found = served.predictor.predict_records(records, query.impute)
        except PredictionError as error:
            raise RefusedError(422, str(error), row=error.row, field=error.field) from None
        answer: dict[str, Any] = {
            "predictions": found.values,
            "model_version": served.export.model_version,
        }
        if query.intervals and (intervals := found.intervals()) is not None:
            answer["intervals"] = intervals
        if query.explain:
            answer |= {"scores": found.explained_scores, "contributions": found.explanations()}
        if found.classes:
            answer["predictions"] = found.by_class()
            answer["labels"] = [found.classes[k] for k in found.likeliest.tolist()]
        elif labels := served.export.labels:
            answer["labels"] = [labels[chance > 0.5] for chance in found.values.tolist()]
        return answer | {"model_age_s": served.age_s, "kafka_reachable": self._feed.kafka_reachable}


def _most_explained(predictor: Predictor) -> int:
    return MAX_CONTRIBUTIONS // len(predictor.details.part_names)


async def _body(receive: Receive) -> bytearray:
    """Counted as it comes, since a chunked body declares no length."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            detail = f"The body is above {MAX_BODY_BYTES:,} bytes. Send fewer rows at a time."
            raise RefusedError(413, detail)
        if not message.get("more_body"):
            return body
    raise RefusedError(400, "The body was cut off.")


def _records(body: bytearray) -> list[dict[str, Any]]:
    try:
        sent = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise RefusedError(400, f"The body is not JSON: {error}.") from None
    records = sent if isinstance(sent, list) else [sent]
    if len(records) > MAX_ROWS:
        raise RefusedError(413, f"Send at most {MAX_ROWS:,} rows at a time, not {len(records):,}.")
    if not {dict}.issuperset(map(type, records)):
        row = next(row for row, record in enumerate(records) if not isinstance(record, dict))
        detail = f'Row {row} is not a JSON object, such as {{"height": 65.8}}.'
        raise RefusedError(422, detail, row=row, field=None)
    return records


@lru_cache(maxsize=16)
def _query(text: bytes) -> _Query:
    given = {name: v for name, v in parse_qsl(text.decode("latin-1")) if name in _Query._fields}
    for name, value in given.items():
        if value.lower() not in _TRUTHS:
            detail = f"{name} is true or false, not {quoted(value)}."
            raise RefusedError(422, detail, row=None, field=name)
    return _Query(**{name: _TRUTHS[value.lower()] for name, value in given.items()})
