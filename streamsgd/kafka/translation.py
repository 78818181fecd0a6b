"""kafka-python's exceptions, turned into ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from kafka import errors as library

from streamsgd.errors import StreamsgdError, UsageError, printable, quoted
from streamsgd.kafka.errors import Denied, Fenced, OffsetGap, Unavailable

_TOPIC_NAME = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
_FENCED = (
    library.ProducerFencedError,
    library.InvalidProducerEpochError,
    library.InvalidProducerIdMappingError,
    library.InvalidTxnStateError,
)
_NOT_AUTHENTICATED = (
    library.SaslAuthenticationFailedError,
    library.UnsupportedSaslMechanismError,
    library.IllegalSaslStateError,
)
_REMEDIES = {
    library.MessageSizeTooLargeError: "The topic needs a max.message.bytes of 1 MiB or more",
    library.RecordListTooLargeError: "The topic needs a segment.bytes of 1 MiB or more",
    library.InvalidRecordError: "A compacted topic takes only messages that have a key",
    library.InvalidSessionTimeoutError: "Set a session.timeout.ms that the cluster allows",
    library.InconsistentGroupProtocolError: "Another program uses the group: choose another --name",
    library.InvalidTransactionTimeoutError: "The brokers need a transaction.max.timeout.ms of 10 s",
    library.InvalidTimestampError: "Check this machine's clock",
    library.UnsupportedVersionError: "streamsgd needs Kafka 2.8 or newer",
}


@contextmanager
def translated(
    doing: str,
    operation: str = "Read",
    *,
    topic: str | None = None,
    group: str = "",
    owner: str = "",
) -> Iterator[None]:
    """Raise our errors instead of the library's.

    The broker says only which kind of resource it denied, so the caller names the `operation`
    and the topic, group or transactional id (`owner`) that it is about to use.
    """
    if topic is not None:
        check_topic_name(topic)
    try:
        yield
    except library.TopicAuthorizationFailedError as error:
        named = error.args[0] if error.args and error.args[0] else topic or ""
        topics = [named] if isinstance(named, str) else sorted(named)
        raise Denied.for_acl(operation, "topic", *topics) from None
    except library.GroupAuthorizationFailedError:
        raise Denied.for_acl(operation, "group", group) from None
    except library.TransactionalIdAuthorizationFailedError:
        raise Denied.for_acl("Write", "transactional id", owner) from None
    except (library.AuthorizationError, *_NOT_AUTHENTICATED) as error:
        raise Denied(f"Kafka denied access while {doing}: {cause_of(error)}.") from None
    except library.OffsetOutOfRangeError as error:
        where, offset = next(iter(error.args[0].items()))
        raise OffsetGap(where.topic, where.partition, offset) from None
    except _FENCED:
        raise Fenced(
            f"Another writer has taken over {quoted(owner, 300)}, or its transaction timed out."
        ) from None
    except library.KafkaError as error:
        failure = f"Kafka failed while {doing}: {cause_of(error)}."
        for kind, remedy in _REMEDIES.items():
            if isinstance(error, kind) or kind.__name__ in str(error):  # some come only as text
                raise StreamsgdError(f"{failure} {remedy}.") from None
        raise Unavailable(failure) from None


def check_topic_name(name: str) -> None:
    if not _TOPIC_NAME.fullmatch(name):
        raise UsageError(
            f"{quoted(name)} cannot name a topic. Use up to 249 letters, digits, dots, _ and -."
        )


def connection_failure(servers: str, error: BaseException | None) -> StreamsgdError:
    """Why no first connection came about, given the last attempt's error."""
    cause = "no answer" if error is None else cause_of(error)
    if isinstance(error, _NOT_AUTHENTICATED):
        return Denied(
            f"Kafka at {servers} refused the login: {cause}. "
            "Check sasl.mechanism and the credentials in --kafka-config."
        )
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        return Denied(
            f"The certificate of Kafka at {servers} is not trusted: {cause}. "
            "Check the host name, and ssl.ca.location in --kafka-config."
        )
    if "_ALERT_" in cause:
        return Denied(
            f"Kafka at {servers} refused the TLS connection: {cause}. "
            "Check ssl.certificate.location and ssl.key.location in --kafka-config."
        )
    return Unavailable(
        f"Cannot reach Kafka at {servers}: {cause}. Check that it runs, "
        "--bootstrap-servers, and security.protocol in --kafka-config."
    )


def cause_of(error: BaseException) -> str:
    """The library's words, without the class names that it wraps them in."""
    detail = error.args[0] if error.args else None
    if isinstance(detail, library.KafkaError):
        return cause_of(detail)
    text = str(detail) if isinstance(detail, str | OSError) else getattr(error, "message", None)
    text = re.sub(r"^(\w+Error: )+| \(_ssl\.c:\d+\)", "", text or type(error).__name__)
    text = re.sub(r"^\d+ ECONNREFUSED$", "connection refused", text)
    return printable(text[:300]).rstrip(".")


def raise_for(error_code: int, *details: object) -> None:
    """Raise the library's exception for a response's error code, if there is one."""
    if error_code:
        raise library.for_code(error_code)(*details)
