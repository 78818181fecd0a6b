"""The dashboard's and the API reference's files, which are served as they are in the package."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response
from starlette.routing import Route

_PATHS = {"dashboard.html": "/", "reference.html": "/docs"}
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# With Trusted Types required and no policy allowed, the browser refuses to take any string as HTML.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def pages() -> Iterator[Route]:
    for file in files("streamsgd.web").joinpath("static").iterdir():
        if media_type := _TYPES.get(PurePath(file.name).suffix):
            page = Response(file.read_bytes(), headers=_HEADERS, media_type=media_type)
            path = _PATHS.get(file.name, f"/static/{file.name}")
            yield Route(path, page, methods=["GET"], include_in_schema=False)
