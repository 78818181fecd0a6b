"""TLS and SASL, from the property names of the Java client and of librdkafka."""

import os
import pkgutil
import re
import ssl
import tempfile
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from kafka.errors import KafkaConnectionError
from kafka.net.sasl.oauth import AbstractTokenProvider

from streamsgd.errors import UsageError, quoted, suggestion
from streamsgd.kafka.properties import jaas_options

Properties = Mapping[str, str]

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")
_TOKEN_PROVIDER = "sasl.oauthbearer.token.provider"

# Each setting has librdkafka's name first and Java's second.
_MECHANISM = ("sasl.mechanisms", "sasl.mechanism")
_CA_FILE = ("ssl.ca.location", "ssl.truststore.location")
_CA_TEXT = ("ssl.ca.pem", "ssl.truststore.certificates")
_CERTIFICATE_FILE = ("ssl.certificate.location", "ssl.keystore.location")
_CERTIFICATE_TEXT = ("ssl.certificate.pem", "ssl.keystore.certificate.chain")
_KEY_FILE = ("ssl.key.location",)
_KEY_TEXT = ("ssl.key.pem", "ssl.keystore.key")

_USED = (
    *(*_MECHANISM, *_CA_FILE, *_CA_TEXT, *_CERTIFICATE_FILE, *_CERTIFICATE_TEXT),
    *(*_KEY_FILE, *_KEY_TEXT, _TOKEN_PROVIDER),
    *("security.protocol", "sasl.jaas.config", "sasl.username", "sasl.password"),
    *("ssl.key.password", "ssl.crl.location", "ssl.endpoint.identification.algorithm"),
    "enable.ssl.certificate.verification",
)
_KNOWN_BUT_UNUSED = re.compile(
    r"security\.providers|sasl\.(kerberos|login|client|oauthbearer)\..+"
    r"|ssl\.(keystore|truststore)\.(type|password)|ssl\.(protocol|enabled\.protocols|providers?)"
    r"|ssl\.(cipher\.suites|curves\.list|sigalgs\.list|ca\.certificate\.stores|engine\..+)"
    r"|ssl\.((key|trust)manager\.algorithm|secure\.random\.implementation)"
)
_PEM_BLOCK = re.compile(r"(-----BEGIN [A-Z0-9 ]+-----)(.*?)(-----END [A-Z0-9 ]+-----)", re.DOTALL)


def security_config(properties: Properties) -> dict[str, Any]:
    """The arguments that kafka-python's clients need for these properties."""
    _refuse_mistyped(properties)
    protocol = _choice(properties, ("security.protocol",), _PROTOCOLS)
    if "security.protocol" not in properties and any(name in properties for name in _USED):
        raise UsageError(
            "There are TLS or SASL properties, but no security.protocol to turn them on. "
            "Set it to SSL, SASL_SSL or SASL_PLAINTEXT."
        )
    config: dict[str, Any] = {"security_protocol": protocol}
    if protocol.endswith("SSL"):
        config["ssl_context"] = _tls_context(properties)
    if protocol.startswith("SASL"):
        config |= _sasl_config(properties)
    return config


def _refuse_mistyped(properties: Properties) -> None:
    """Ignoring a mistyped name could mean a connection with less protection than was meant."""
    for name in properties:
        if name in _USED or _KNOWN_BUT_UNUSED.fullmatch(name):
            continue
        is_security = name.lower().startswith(("security.", "ssl.", "sasl."))
        if is_security or get_close_matches(name.lower(), _USED, cutoff=0.85):
            raise UsageError(f"Unknown Kafka property {quoted(name)}. {suggestion(name, _USED)}")


def _given(properties: Properties, names: Sequence[str]) -> str | None:
    """The first of these names that has a value."""
    return next((name for name in names if properties.get(name)), None)


def _choice(properties: Properties, names: Sequence[str], choices: Sequence[str]) -> str:
    name = _given(properties, names)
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


def _tls_context(properties: Properties) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    identification = properties.get("ssl.endpoint.identification.algorithm", "https")
    context.check_hostname = identification.lower() not in ("", "none")
    if properties.get("enable.ssl.certificate.verification", "").lower() == "false":
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    try:
        _load_trust(context, properties)
    except (ssl.SSLError, TypeError):  # the latter for text that is not ASCII
        raise UsageError(
            "The CA certificates or the revocation list are not valid PEM. Check ssl.ca.location."
        ) from None
    _load_identity(context, properties)
    return context


def _load_trust(context: ssl.SSLContext, properties: Properties) -> None:
    location = properties.get("ssl.ca.location")
    if location and Path(location).is_dir():
        context.load_verify_locations(capath=location)
    elif location != "probe" and (authorities := _pem(properties, _CA_FILE, _CA_TEXT)):
        context.load_verify_locations(cadata=authorities)
    else:
        context.load_default_certs()
    if _pem(properties, ("ssl.crl.location",), ()):
        context.load_verify_locations(properties["ssl.crl.location"])
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF


def _load_identity(context: ssl.SSLContext, properties: Properties) -> None:
    pem = _pem(properties, _CERTIFICATE_FILE, _CERTIFICATE_TEXT)
    pem += _pem(properties, _KEY_FILE, _KEY_TEXT)
    if not pem:
        return
    # Without a password OpenSSL would ask for one on the terminal.
    password = properties.get("ssl.key.password", "")
    try:
        if _given(properties, _CERTIFICATE_TEXT + _KEY_TEXT):
            # Python loads keys only from files. This directory is readable by its owner alone.
            with tempfile.TemporaryDirectory() as directory:
                file = Path(directory, "identity.pem")
                file.write_text(pem)
                context.load_cert_chain(file, password=password)
        else:
            certificate = properties.get(_given(properties, _CERTIFICATE_FILE) or "", os.devnull)
            context.load_cert_chain(certificate, properties.get(_KEY_FILE[0]) or None, password)
    except ssl.SSLError:
        raise UsageError(
            "Cannot load the client certificate with its key. Check that both are given, "
            "that they belong together, and ssl.key.password."
        ) from None


def _pem(properties: Properties, file_names: Sequence[str], text_names: Sequence[str]) -> str:
    """The PEM blocks in a property or in the file that it names, each on lines of its own."""
    name = _given(properties, (*file_names, *text_names))
    if name is None:
        return ""
    text = properties[name]
    if name in file_names:
        try:
            text = Path(text).read_text(encoding="latin-1")
        except OSError as error:
            raise UsageError(f"Cannot read the file that {name} names: {error.strerror}.") from None
    blocks = _PEM_BLOCK.findall(text)
    if not blocks:
        raise UsageError(
            f"{name} is not in PEM format. Convert a PKCS12 store with `openssl pkcs12 -in "
            "store.p12 -out store.pem`, and a JKS store first with `keytool -importkeystore "
            "-srckeystore store.jks -destkeystore store.p12 -deststoretype PKCS12`."
        )
    return "".join("\n".join([begin, *body.split(), end, ""]) for begin, body, end in blocks)
