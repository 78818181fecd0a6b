"""How to log in to a cluster, from the property names of the Java client and of librdkafka."""

import pkgutil
import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

from kafka.errors import KafkaConnectionError
from kafka.net.sasl.oauth import AbstractTokenProvider

from streamsgd import tls
from streamsgd.errors import UsageError, quoted, suggestion
from streamsgd.kafka.properties import jaas_options
from streamsgd.tls import Properties, given

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")
_TOKEN_PROVIDER = "sasl.oauthbearer.token.provider"
_MECHANISM = ("sasl.mechanisms", "sasl.mechanism")
_USED = (
    *(*tls.NAMES, *_MECHANISM, _TOKEN_PROVIDER),
    *("security.protocol", "sasl.jaas.config", "sasl.username", "sasl.password"),
)
_KNOWN_BUT_UNUSED = re.compile(r"security\.providers|sasl\.(kerberos|login|client|oauthbearer)\..+")


def security_config(properties: Properties) -> dict[str, Any]:
    """The arguments that kafka-python's clients need for these properties."""
    _refuse_mistyped(properties)
    protocol = _choice(properties, ("security.protocol",), _PROTOCOLS)
    if not properties.get("security.protocol") and given(properties, _USED):
        raise UsageError(
            "There are TLS or SASL properties, but no security.protocol to turn them on. "
            "Set it to SSL, SASL_SSL or SASL_PLAINTEXT."
        )
    config: dict[str, Any] = {"security_protocol": protocol}
    if protocol.endswith("SSL"):
        config["ssl_context"] = tls.tls_context(properties)
    if protocol.startswith("SASL"):
        config |= _sasl_config(properties)
    return config


def _refuse_mistyped(properties: Properties) -> None:
    """Ignoring a mistyped name could mean a connection with less protection than was meant."""
    for name in properties:
        if name in _USED or tls.is_known(name) or _KNOWN_BUT_UNUSED.fullmatch(name):
            continue
        is_security = name.lower().startswith(("security.", "ssl.", "sasl."))
        if is_security or get_close_matches(name.lower(), _USED, cutoff=0.85):
            raise UsageError(f"Unknown Kafka property {quoted(name)}. {suggestion(name, _USED)}")


def _choice(properties: Properties, names: Sequence[str], choices: Sequence[str]) -> str:
    name = given(properties, names)
    value = properties[name].upper() if name else choices[0]
    if value not in choices:
        raise UsageError(f"{name} is {quoted(value, 20)}, not one of {', '.join(choices)}.")
    return value


def _sasl_config(properties: Properties) -> dict[str, Any]:
    mechanism = _choice(properties, _MECHANISM, _MECHANISMS)
    if mechanism == "OAUTHBEARER":
        provider = _TokenProvider(_token_source(properties))
        return {"sasl_mechanism": mechanism, "sasl_oauth_token_provider": provider}
    jaas = jaas_options(properties.get("sasl.jaas.config", ""))
    username = properties.get("sasl.username") or jaas.get("username")
    password = properties.get("sasl.password") or jaas.get("password")
    if not username or not password:
        raise UsageError(
            f"SASL {mechanism} needs sasl.username and sasl.password, or both in sasl.jaas.config."
        )
    return {
        "sasl_mechanism": mechanism,
        "sasl_plain_username": username,
        "sasl_plain_password": password,
    }


def _token_source(properties: Properties) -> Callable[[], str]:
    try:
        source: Callable[[], str] = pkgutil.resolve_name(properties.get(_TOKEN_PROVIDER, ""))
        if callable(source):
            return source
        cause = "it is not callable"
    except (ImportError, AttributeError) as error:
        cause = str(error)
    except ValueError:
        cause = "it is absent or has another form"
    raise UsageError(f"OAUTHBEARER needs {_TOKEN_PROVIDER}=module:callable, but {cause}.")


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, source: Callable[[], str]) -> None:
        self._source = source

    def token(self) -> str:
        try:
            return self._source()
        except Exception as error:
            # Only the type is shown: the message may quote a client secret.
            raise KafkaConnectionError(f"{_TOKEN_PROVIDER} raised {type(error).__name__}") from None
