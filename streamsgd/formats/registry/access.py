"""Where a Schema Registry is and how to be let in, from the usual client property names."""

import base64
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

from streamsgd import tls
from streamsgd.errors import UsageError, quoted, suggestion

_PREFIX = "schema.registry."
_TOKEN_HEADERS = {
    "bearer.auth.logical.cluster": "target-sr-cluster",
    "bearer.auth.identity.pool.id": "Confluent-Identity-Pool-Id",
}
_HEADER_VALUE = re.compile(r"[!-~]+")
_NEXT_URL = re.compile(r",\s*(?=https?://)")  # a password may hold a comma


@dataclass(frozen=True)
class RegistryAccess:
    urls: tuple[str, ...]  # of one registry's servers, without credentials
    headers: Mapping[str, str] = field(repr=False)
    tls: ssl.SSLContext | None = field(repr=False)

    @classmethod
    def of(cls, listed_urls: str, properties: Mapping[str, str]) -> Self:
        # Clients differ in which of these names they write with the prefix.
        settings = {name.removeprefix(_PREFIX): value for name, value in properties.items()}
        urls, logins = zip(*map(_split, _NEXT_URL.split(listed_urls.strip(", "))), strict=True)
        secure = any(url.startswith("https:") for url in urls)
        headers = _headers(settings, max(logins, key=bool))
        return cls(urls, headers, _tls_context(settings) if secure else None)


def _split(url: str) -> tuple[str, str]:
    """The URL without its `user:password`, and that."""
    try:
        parts = urlsplit(url)
        stray = "@" in parts.path or parts.query or parts.fragment or not url.isprintable()
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not stray:
            login, _, host = parts.netloc.rpartition("@")
            return f"{parts.scheme}://{host}{parts.path.rstrip('/')}", unquote(login)
    except ValueError:
        pass
    raise UsageError(  # which part of a malformed URL is the password can't be told, so none shows
        "A Schema Registry's URL is written http[s]://[user:password@]host[:port][/path], with "
        "special characters in the password percent-encoded. Check --schema-registry."
    )


def _headers(settings: Mapping[str, str], login_in_url: str) -> dict[str, str]:
    if settings.get("bearer.auth.token"):
        headers = {"Authorization": "Bearer " + _header_value(settings, "bearer.auth.token")}
        given = filter(settings.get, _TOKEN_HEADERS)
        return headers | {_TOKEN_HEADERS[name]: _header_value(settings, name) for name in given}
    login = login_in_url or settings.get("basic.auth.user.info")
    if login:
        return {"Authorization": "Basic " + base64.b64encode(login.encode()).decode()}
    for name in ("basic.auth.credentials.source", "bearer.auth.credentials.source"):
        if settings.get(name, "URL").upper() != "URL":
            raise UsageError(
                f"{name} is set, but the Schema Registry's credentials are not. "
                "Give basic.auth.user.info=USER:PASSWORD or bearer.auth.token."
            )
    return {}


def _header_value(settings: Mapping[str, str], name: str) -> str:
    value = settings[name].strip()
    if not _HEADER_VALUE.fullmatch(value):  # the HTTP library's own complaint would quote it
        raise UsageError(f"{name} holds a space or a character that is not ASCII.")
    return value


def _tls_context(settings: Mapping[str, str]) -> ssl.SSLContext:
    for name in settings:
        if name.startswith("ssl.") and not tls.is_known(name):
            hint = suggestion(name, tls.NAMES)
            raise UsageError(f"Unknown property {quoted(_PREFIX + name)}. {hint}")
    try:
        return tls.tls_context(settings)
    except UsageError as error:
        raise UsageError(f"In the {_PREFIX}* properties: {error}") from None
