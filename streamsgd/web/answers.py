"""JSON answers, and refusals."""

from collections.abc import Mapping

import orjson
from starlette.responses import Response

from streamsgd.web.feed import Feed
from streamsgd.web.served import Served


def encoded(body: object) -> bytes:
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


def answer(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(body), status, headers, "application/json")


class RefusedError(Exception):
    def __init__(
        self, status: int, detail: str, headers: Mapping[str, str] | None = None, **place: object
    ) -> None:
        super().__init__(detail)
        self.response = answer({"detail": detail, **place}, status, headers)


def served_by(feed: Feed) -> Served:
    if served := feed.served:
        return served
    detail = f"There is no model yet. `streamsgd learn --topic {feed.name}` makes one."
    raise RefusedError(503, feed.waiting or detail, {"Retry-After": "1"})
