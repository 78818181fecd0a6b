"""TLS from the property names of the Java client and of librdkafka, for brokers and registries."""

import os
import re
import ssl
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from streamsgd.errors import UsageError

Properties = Mapping[str, str]

# Each setting has librdkafka's name first and Java's second.
_CA_FILE = ("ssl.ca.location", "ssl.truststore.location")
_CA_TEXT = ("ssl.ca.pem", "ssl.truststore.certificates")
_CERTIFICATE_FILE = ("ssl.certificate.location", "ssl.keystore.location")
_CERTIFICATE_TEXT = ("ssl.certificate.pem", "ssl.keystore.certificate.chain")
_KEY_FILE = ("ssl.key.location",)
_KEY_TEXT = ("ssl.key.pem", "ssl.keystore.key")

NAMES = (
    *(*_CA_FILE, *_CA_TEXT, *_CERTIFICATE_FILE, *_CERTIFICATE_TEXT, *_KEY_FILE, *_KEY_TEXT),
    *("ssl.key.password", "ssl.crl.location", "ssl.endpoint.identification.algorithm"),
    "enable.ssl.certificate.verification",
)
_KNOWN_BUT_UNUSED = re.compile(
    r"ssl\.(keystore|truststore)\.(type|password)|ssl\.(protocol|enabled\.protocols|providers?)"
    r"|ssl\.(cipher\.suites|curves\.list|sigalgs\.list|ca\.certificate\.stores|engine\..+)"
    r"|ssl\.((key|trust)manager\.algorithm|secure\.random\.implementation)"
)
_PEM_BLOCK = re.compile(r"(-----BEGIN [A-Z0-9 ]+-----)(.*?)(-----END [A-Z0-9 ]+-----)", re.DOTALL)


def is_known(name: str) -> bool:
    return name in NAMES or bool(_KNOWN_BUT_UNUSED.fullmatch(name))


def given(properties: Properties, names: Sequence[str]) -> str | None:
    """The first of these names that has a value."""
    return next((name for name in names if properties.get(name)), None)


def tls_context(properties: Properties) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    identification = properties.get("ssl.endpoint.identification.algorithm", "https")
    context.check_hostname = identification.lower() not in ("", "none")
    if properties.get("enable.ssl.certificate.verification", "").lower() == "false":
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    try:
        _load_trust(context, properties)
    except ssl.SSLError, TypeError:  # the latter for text that is not ASCII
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
        if given(properties, _CERTIFICATE_TEXT + _KEY_TEXT):
            # Python loads keys only from files. This directory is readable by its owner alone.
            with tempfile.TemporaryDirectory() as directory:
                file = Path(directory, "identity.pem")
                file.write_text(pem)
                context.load_cert_chain(file, password=password)
        else:
            certificate = properties.get(given(properties, _CERTIFICATE_FILE) or "", os.devnull)
            context.load_cert_chain(certificate, properties.get(_KEY_FILE[0]) or None, password)
    except ssl.SSLError:
        raise UsageError(
            "Cannot load the client certificate with its key. Check that both are given, "
            "that they belong together, and ssl.key.password."
        ) from None


def _pem(properties: Properties, file_names: Sequence[str], text_names: Sequence[str]) -> str:
    """The PEM blocks in a property or in the file that it names, each on lines of its own."""
    name = given(properties, (*file_names, *text_names))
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
