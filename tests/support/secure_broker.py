"""One real broker with every kind of listener that users meet, and with ACLs on.

user = secure_broker.new_user()
secure_broker.create_topic("sales")
secure_broker.grant(user, "Read", "topic", "sales")
file = secure_broker.properties_file("SCRAM-SHA-256", user)  # for --kafka-config
"""

import base64
import json
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from confluent_kafka import admin

from streamsgd.kafka.connection import Connection
from streamsgd.services.broker import HOST, LocalBroker, free_port
from tests.support.certificates import Identity
from tests.support.clients import TIMEOUT_S, client_properties, create_topic, eventually

LOGINS = ("TLS", "mTLS", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")
SUPER_USER = "root"  # may use every login
PASSWORD = "hunter2-secret"  # of every user, and of every client's key

_PROTOCOLS = {"PLAINTEXT": "PLAINTEXT", "TLS": "SSL", "MTLS": "SSL", "SASL": "SASL_SSL"}
_MODULES = "org.apache.kafka.common.security"
_SCRAM = f"{_MODULES}.scram.ScramLoginModule required;"
_JAAS = {
    "plain": f'{_MODULES}.plain.PlainLoginModule required user_{SUPER_USER}="{PASSWORD}";',
    "scram-sha-256": _SCRAM,
    "scram-sha-512": _SCRAM,
    "oauthbearer": f"{_MODULES}.oauthbearer.OAuthBearerLoginModule required "
    'unsecuredLoginStringClaim_sub="broker";',
}
_RESOURCES = {
    "topic": admin.ResourceType.TOPIC,
    "group": admin.ResourceType.GROUP,
    "transactional id": admin.ResourceType.TRANSACTIONAL_ID,
}


def token(lifetime_s: int = 600) -> str:
    """An unsigned JWT for the super user, which Kafka's validator for tests accepts."""
    now = int(time.time())
    parts = ({"alg": "none"}, {"sub": SUPER_USER, "iat": now - 1000, "exp": now + lifetime_s})
    encoded = [base64.urlsafe_b64encode(json.dumps(part).encode()) for part in parts]
    return "".join(part.decode().rstrip("=") + "." for part in encoded)


class SecureBroker:
    """Its `bootstrap_servers` are a plaintext listener on which everybody is a super user."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.authority = Identity.create("authority")
        self.ca_file = self._write(self.authority.certificate_pem())
        server = Identity.create("broker", self.authority, HOST)
        self._ports = {name: free_port() for name in (*_PROTOCOLS, "CONTROLLER")}
        protocols = _PROTOCOLS | {"CONTROLLER": "PLAINTEXT"}
        properties = {
            "listeners": ",".join(f"{name}://{HOST}:{port}" for name, port in self._ports.items()),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "controller.quorum.voters": f"1@{HOST}:{self._ports['CONTROLLER']}",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": str(self._write(server.key_pem() + server.certificate_pem())),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": str(self.ca_file),
            "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
            "listener.name.mtls.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": ",".join(_JAAS).upper(),
            **{f"listener.name.sasl.{name}.sasl.jaas.config": jaas for name, jaas in _JAAS.items()},
            "connections.max.reauth.ms": "2000",  # so that every longer test logs in again
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:ANONYMOUS;User:{SUPER_USER}",
        }
        self._broker = LocalBroker(self._ports["PLAINTEXT"], properties=properties, heap_mb=400)
        self.bootstrap_servers = self._broker.bootstrap_servers

    def __enter__(self) -> Self:
        self._broker.start()
        self._admin = admin.AdminClient(client_properties(self.bootstrap_servers))
        self.new_user(SUPER_USER)
        return self

    def __exit__(self, *_: object) -> None:
        del self._admin
        self._broker.stop()

    def new_user(self, name: str | None = None) -> str:
        """A user with no rights yet, who can log in by SCRAM or by mutual TLS."""
        name = name or f"u{uuid.uuid4().hex[:8]}"
        for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
            info = admin.ScramCredentialInfo(mechanism, 4096)
            change = admin.UserScramCredentialUpsertion(name, info, PASSWORD.encode())
            self._admin.alter_user_scram_credentials([change])[name].result(TIMEOUT_S)

        def known() -> bool:
            answer = self._admin.describe_user_scram_credentials([name])[name]
            return not answer.exception() and len(answer.result().scram_credential_infos) == 2

        eventually(known)
        return name

    def create_topic(
        self, topic: str, partitions: int = 1, configs: dict[str, str] | None = None
    ) -> None:
        create_topic(self.bootstrap_servers, topic, partitions, configs)

    def grant(
        self, user: str, operations: str, resource: str, name: str, prefixed: bool = False
    ) -> None:
        """Allow `operations`, such as "Read,Write", on a topic, group or transactional id."""
        patterns = admin.ResourcePatternType
        for operation in operations.split(","):
            fields = (
                *(_RESOURCES[resource], name, patterns.PREFIXED if prefixed else patterns.LITERAL),
                *(f"User:{user}", "*", operation.replace("Configs", "_Configs").upper(), "ALLOW"),
            )
            [creation] = self._admin.create_acls([admin.AclBinding(*fields)]).values()
            creation.result(TIMEOUT_S)
            sought = admin.AclBindingFilter(*fields)
            eventually(lambda sought=sought: self._admin.describe_acls(sought).result(TIMEOUT_S))

    def properties(self, login: str = "SCRAM-SHA-256", user: str = SUPER_USER) -> dict[str, str]:
        """Client properties for one of the LOGINS, under librdkafka's names."""
        listener = login.upper() if login.endswith("TLS") else "SASL"
        properties = {
            "bootstrap.servers": f"{HOST}:{self._ports[listener]}",
            "security.protocol": _PROTOCOLS[listener],
            "ssl.ca.location": str(self.ca_file),
        }
        if login == "mTLS":
            identity = Identity.create(user, self.authority)
            properties["ssl.certificate.location"] = str(self._write(identity.certificate_pem()))
            properties["ssl.key.location"] = str(self._write(identity.key_pem(PASSWORD)))
            properties["ssl.key.password"] = PASSWORD
        elif login == "OAUTHBEARER":
            properties["sasl.mechanism"] = login
            properties["sasl.oauthbearer.token.provider"] = "tests.support.secure_broker:token"
        elif listener == "SASL":
            properties |= {"sasl.mechanism": login, "sasl.username": user}
            properties["sasl.password"] = PASSWORD
        return properties

    def properties_file(
        self,
        login: str = "SCRAM-SHA-256",
        user: str = SUPER_USER,
        changes: Mapping[str, str | None] | None = None,
    ) -> Path:
        """A file for `--kafka-config`. A change to None removes the property."""
        properties = self.properties(login, user) | dict(changes or {})
        return self._write("".join(f"{k}={v}\n" for k, v in properties.items() if v is not None))

    def connection(
        self,
        login: str = "SCRAM-SHA-256",
        user: str = SUPER_USER,
        changes: Mapping[str, str | None] | None = None,
    ) -> Connection:
        return Connection.load(None, self.properties_file(login, user, changes))

    def _write(self, text: str) -> Path:
        file = self._directory / uuid.uuid4().hex
        file.write_text(text)
        return file
