"""A Schema Registry, asked through Confluent's HTTP interface for the schema behind an id."""

import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from streamsgd.errors import StreamsgdError, printable, quoted
from streamsgd.formats.registry.access import RegistryAccess

if TYPE_CHECKING:
    import httpx

_TIMEOUT_S = 5
_MAX_ID = 2**31 - 1
_REFUSED = (401, 403)
_TRY_LATER = (408, 429)
_NOT_REGISTERED = (40401, 40402, 40403)  # the registry's codes for a subject, version and id
_TLS_REFUSAL = re.compile(r"CERTIFICATE|ALERT_(UNKNOWN_CA|HANDSHAKE|ACCESS)|WRONG_VERSION_NUMBER")


class RegistryUnavailable(StreamsgdError):
    """The registry gave no answer. Nothing is wrong with the messages: try them again later."""


@dataclass(frozen=True)
class Registered:
    format: str  # AVRO, JSON or PROTOBUF
    texts: tuple[str, ...]  # the schema, after those that it refers to


class Registry:
    """Safe to call from several threads. An id never changes its schema, so each is asked once."""

    def __init__(self, access: RegistryAccess) -> None:
        self._access = access
        self._urls = list(access.urls)  # the one that answered last comes first
        self._known: dict[int, Registered] = {}
        self._asking = threading.Lock()

    @classmethod
    def from_properties(cls, url: str | None, properties: Mapping[str, str]) -> Self | None:
        """The registry at `url`, or else at `schema.registry.url`. Nothing is asked of it yet."""
        url = url or properties.get("schema.registry.url")
        return cls(RegistryAccess.of(url, properties)) if url else None

    def __repr__(self) -> str:
        return f"Registry({','.join(self._access.urls)!r})"

    def lookup(self, schema_id: int) -> Registered | None:
        """None for an unknown id. That is not remembered, since the id may yet be given out."""
        if schema_id not in self._known and schema_id <= _MAX_ID:
            with self._asking:
                if schema_id not in self._known and (registered := self._fetch(schema_id)):
                    self._known[schema_id] = registered
        return self._known.get(schema_id)

    def _fetch(self, schema_id: int) -> Registered | None:
        import httpx

        # Certificates are of no use without TLS, and loading the default ones is slow.
        headers, verify = self._access.headers, self._access.tls or False
        with httpx.Client(headers=headers, verify=verify, timeout=_TIMEOUT_S) as client:
            answer = self._get(client, f"/schemas/ids/{schema_id}")
            if answer is None:
                return None
            kind = answer.get("schemaType") or _format_of(answer["schema"])
            referred = self._referred(client, answer, set()) if kind == "AVRO" else []
        return Registered(kind, (*referred, answer["schema"]))

    def _referred(self, client: httpx.Client, answer: Any, seen: set[str]) -> list[str]:
        texts = []
        for reference in answer.get("references") or ():
            subject, version = reference["subject"], reference["version"]
            path = f"/subjects/{quote(subject, safe='')}/versions/{version}?deleted=true"
            if path not in seen:
                seen.add(path)
                if (inner := self._get(client, path)) is None:
                    raise self._error(f"lacks version {version} of the subject {quoted(subject)}")
                texts += [*self._referred(client, inner, seen), inner["schema"]]
        return texts

    def _get(self, client: httpx.Client, path: str) -> Any:
        response = self._respond(client, path)
        status = response.status_code
        if status in _REFUSED:
            raise self._error(
                f"refused access (HTTP status {status})",
                "basic.auth.user.info or bearer.auth.token in the file of --kafka-config",
            )
        try:
            answer = dict(response.json())
        except ValueError, TypeError:
            answer = {}
        if status == 200 and isinstance(answer.get("schema"), str):
            return answer
        # Any web server says 404. Taking that for an unknown id would reject every message.
        if status == 404 and answer.get("error_code") in _NOT_REGISTERED:
            return None
        raise self._error(f"does not answer as a Schema Registry does (HTTP status {status})")

    def _respond(self, client: httpx.Client, path: str) -> httpx.Response:
        """The response of the first server that is up."""
        import httpx

        for _ in self._access.urls:
            try:
                response = client.get(self._urls[0] + path)
                if not response.is_server_error and response.status_code not in _TRY_LATER:
                    return response
                cause = f"HTTP status {response.status_code}"
            except httpx.InvalidURL:
                raise self._error("has no valid address") from None
            except httpx.HTTPError as error:
                cause = printable(str(error)).rstrip(".") or type(error).__name__
                if _TLS_REFUSAL.search(cause):  # waiting would not cure it
                    settings = "the schema.registry.ssl properties"
                    raise self._error(f"failed the TLS handshake: {cause}", settings) from None
            self._urls.append(self._urls.pop(0))
        raise RegistryUnavailable(
            f"The Schema Registry at {', '.join(self._access.urls)} is unavailable: {cause}."
        )

    def _error(self, what: str, check: str = "--schema-registry") -> StreamsgdError:
        return StreamsgdError(f"The Schema Registry at {self._urls[0]} {what}. Check {check}.")


def _format_of(text: str) -> str:
    """Confluent's registry leaves the format out for Avro alone, but others always do."""
    if not text.lstrip().startswith(("{", "[", '"')):
        return "PROTOBUF"
    is_avro = re.search(r'"type"\s*:\s*"record"', text)
    return "JSON" if not is_avro and re.search(r'"\$schema"|"object"', text) else "AVRO"
