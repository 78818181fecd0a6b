"""Who may ask."""

import hmac
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Receive, Scope, Send

from streamsgd.errors import UsageError, quoted
from streamsgd.web.answers import RefusedError
from streamsgd.web.listening import is_loopback, names_loopback


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.token and not is_loopback(self.host):
            raise UsageError(
                f"Other machines can reach --host {quoted(self.host)}, so it needs a token. Set "
                "STREAMSGD_TOKEN or --token."
            )
        if self.token and not all("!" <= character <= "~" for character in self.token):
            raise UsageError("A token has only printable ASCII, with no spaces or line ends.")


class Guard:
    """Everything needs the token but the `public` paths, which hold nothing of the model."""

    def __init__(
        self, app: ASGIApp, host: str, token: str | None = None, public: Collection[str] = ()
    ) -> None:
        self._app, self._public = app, public
        self._token = (token or "").encode()
        self._is_local = is_loopback(host)
        self._good_host = b"localhost"  # the last one, which spares parsing it again

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope["path"], dict(scope["headers"]))
        except RefusedError as refusal:
            await refusal.response(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, path: str, headers: dict[bytes, bytes]) -> None:
        if self._is_local and (host := headers.get(b"host", b"localhost")) != self._good_host:
            if not names_loopback(host.decode("latin-1")):
                raise RefusedError(403, "This server answers only to localhost. See --host.")
            self._good_host = host
        if self._token and path not in self._public:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self._token):
                detail = "Send the server's token, in the header `Authorization: Bearer TOKEN`."
                raise RefusedError(401, detail, {"WWW-Authenticate": "Bearer"})
