"""POST /predict. It is the hot route, so no pydantic model stands between bytes and numbers."""

import time
from typing import Any

import numpy as np
import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from streamsgd.engine.predictor import PredictionError
from streamsgd.errors import quoted
from streamsgd.web.answers import RefusedError, answer, served_by
from streamsgd.web.feed import Feed
from streamsgd.web.serving_metrics import ServingMetrics

MAX_BODY_BYTES = 4 << 20
MAX_ROWS = 10_000
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class Predicting:
    def __init__(self, feed: Feed, metrics: ServingMetrics) -> None:
        self._feed, self._metrics = feed, metrics

    async def route(self, request: Request) -> Response:
        began_s = time.perf_counter()
        try:
            records = _records(await _body(request))
            response = answer(self._predict(records, _wants_imputing(request)))
            rows = len(records)
        except RefusedError as refusal:
            response, rows = refusal.response, 0
        self._metrics.count(response.status_code, rows, time.perf_counter() - began_s)
        return response

    def _predict(self, records: list[dict[str, Any]], impute: bool) -> dict[str, Any]:
        served = served_by(self._feed)  # once, so that the version is that of the numbers
        try:
            predictions = served.predictor.predict_records(records, impute=impute)
        except PredictionError as error:
            raise RefusedError(422, str(error), row=error.row, field=error.field) from None
        values = predictions.values.tolist()
        body = {"predictions": values, "model_version": served.export.model_version}
        if (intervals := predictions.intervals()) is not None:
            body["intervals"] = np.ascontiguousarray(intervals)
        if labels := served.export.labels:
            body["labels"] = [labels[chance > 0.5] for chance in values]
        return body | {"model_age_s": served.age_s, "kafka_reachable": self._feed.kafka_reachable}


async def _body(request: Request) -> bytearray:
    """Counted as it comes, since a chunked body declares no length."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise RefusedError(
                    413, f"The body is above {MAX_BODY_BYTES:,} bytes. Send fewer rows at a time."
                )
    except ClientDisconnect:
        raise RefusedError(400, "The body was cut off.") from None
    return body


def _records(body: bytearray) -> list[dict[str, Any]]:
    try:
        sent = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise RefusedError(400, f"The body is not JSON: {error}.") from None
    records = sent if isinstance(sent, list) else [sent]
    if len(records) > MAX_ROWS:
        raise RefusedError(413, f"Send at most {MAX_ROWS:,} rows at a time, not {len(records):,}.")
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            detail = f'Row {row} is not a JSON object, such as {{"height": 65.8}}.'
            raise RefusedError(422, detail, row=row, field=None)
    return records


def _wants_imputing(request: Request) -> bool:
    if not request.scope["query_string"]:
        return False
    asked = request.query_params.get("impute", "false")
    if asked.lower() not in _TRUTHS:
        detail = f"impute is true or false, not {quoted(asked)}."
        raise RefusedError(422, detail, row=None, field="impute")
    return _TRUTHS[asked.lower()]
