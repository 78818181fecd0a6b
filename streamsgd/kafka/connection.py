"""Where a cluster is, and how to be let in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from streamsgd.errors import UsageError, quoted
from streamsgd.kafka.properties import read_properties
from streamsgd.kafka.security import security_config

_ADDRESS = re.compile(r"((?P<scheme>\w+)://)?([\w.\-]+|\[[\w:.%]+\])(:(?P<port>\d{1,5}))?")


@dataclass(frozen=True, eq=False)
class Connection:
    bootstrap_servers: str = "localhost:9092"
    client_id: str = "streamsgd"
    # Above the 6 s that brokers demand by default, and short enough for a prompt standby.
    session_timeout_ms: int = 8000
    connect_timeout_ms: int = 3000
    security: Mapping[str, Any] = field(default_factory=dict, repr=False)
    registry_properties: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def load(
        cls, bootstrap_servers: str | None = None, properties_file: Path | None = None
    ) -> Self:
        """Read a file of client properties. Servers that are given overrule those in it."""
        properties = read_properties(properties_file) if properties_file else {}
        listed = properties.get("bootstrap.servers") or properties.get("metadata.broker.list")
        security = security_config(properties)
        servers = bootstrap_servers or listed or cls.bootstrap_servers
        return cls(
            bootstrap_servers=_addresses(servers, security["security_protocol"]),
            client_id=properties.get("client.id") or cls.client_id,
            session_timeout_ms=_duration(properties, "session.timeout.ms", cls.session_timeout_ms),
            connect_timeout_ms=_duration(
                properties, "socket.connection.setup.timeout.ms", cls.connect_timeout_ms
            ),
            security=security,
            registry_properties={
                name: value
                for name, value in properties.items()
                if name.startswith(("schema.registry.", "basic.auth.", "bearer.auth."))
            },
        )


def _addresses(servers: str, protocol: str) -> str:
    addresses = [address.strip() for address in servers.strip(", ").split(",")]
    for address in addresses:
        match = _ADDRESS.fullmatch(address)
        if match is None or int(match["port"] or 0) >= 2**16:
            shown = address.rpartition("@")[2]  # what comes before could be a password
            raise UsageError(f"A bootstrap server is written host:port. Check {quoted(shown)}.")
        if (match["scheme"] or "").upper().endswith("SSL") and not protocol.endswith("SSL"):
            raise UsageError(
                f"{quoted(address)} asks for TLS, but security.protocol is {protocol}. Set it in "
                "--kafka-config."
            )
    return ",".join(addresses)


def _duration(properties: Mapping[str, str], name: str, default_ms: int) -> int:
    text = properties.get(name, str(default_ms))
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise UsageError(f"{name} is {quoted(text)}, not a positive number of milliseconds.")
    return int(text)
