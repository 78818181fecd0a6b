"""Topics, offsets and groups: all that is neither reading nor writing messages."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kafka import errors as library
from kafka.protocol.admin import (
    CreateTopicsRequest,
    DeleteTopicsRequest,
    DescribeConfigsRequest,
    DescribeGroupsRequest,
)
from kafka.protocol.consumer import ListOffsetsRequest
from kafka.protocol.metadata import FindCoordinatorRequest, MetadataRequest

from streamsgd.errors import StreamsgdError, printable, quoted
from streamsgd.kafka.closing import Closing
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.errors import Denied
from streamsgd.kafka.internals.membership import leave_request
from streamsgd.kafka.internals.network import TIMEOUT_S, Requester
from streamsgd.kafka.translation import check_topic_name, raise_for, translated

_CLUSTER_DEFAULT = -1
_EARLIEST, _LATEST = -2, -1
_TOPIC_RESOURCE = 2
_REQUEST_TIMEOUT_MS = int(TIMEOUT_S * 1000) - 1000
_REFUSED_CONFIGS = (
    library.PolicyViolationError,
    library.InvalidConfigurationError,
    library.InvalidRequestError,
)


@dataclass(frozen=True)
class TopicInfo:
    topic_id: str  # empty before Kafka 2.8
    partitions: int


@dataclass(frozen=True)
class TopicSpec:
    name: str
    partitions: int = 1
    configs: Mapping[str, str] = field(default_factory=dict)
    optional_configs: Mapping[str, str] = field(default_factory=dict)  # dropped where refused

    def __str__(self) -> str:
        settings = {"partitions": self.partitions, **self.configs}
        listed = ", ".join(f"{name}={value}" for name, value in settings.items())
        return f"{quoted(self.name, 300)} ({listed})"


@dataclass(frozen=True)
class Bounds:
    start: int
    stable_end: int  # the last stable offset: no transaction is open below it
    end: int  # the high watermark


class Cluster(Closing):
    """Any thread may use it."""

    def __init__(self, connection: Connection) -> None:
        with translated("connecting"):
            self._requester = Requester(connection)
        self._ask = self._requester.ask
        self.cluster_id = self._requester.cluster_id

    def close(self) -> None:
        self._requester.close()

    def describe(self, topic: str) -> TopicInfo | None:
        """None if there is no such topic."""

        def attempt() -> TopicInfo | None:
            [found] = self._metadata([topic]).topics
            if found.error_code == library.UnknownTopicOrPartitionError.errno:
                return None
            raise_for(found.error_code, topic)
            return TopicInfo(str(found.topic_id or ""), len(found.partitions))

        with translated(f"looking up topic {topic}", "Describe", topic=topic):
            return _retried(attempt)

    def ensure(self, specs: Sequence[TopicSpec]) -> None:
        """Create the topics that are missing, and wait until they can be used."""
        for spec in specs:
            check_topic_name(spec.name)
        with translated("creating topics", "Describe"):
            found = _retried(lambda: self._metadata([spec.name for spec in specs])).topics
            codes = {topic.name: topic.error_code for topic in found}
            # A topic that we may not see counts as missing, so that the error lists all of them.
            missing = [spec for spec in specs if codes[spec.name]]
            if missing:
                _retried(lambda: self._create(missing))
            for spec in missing:
                self._await_leaders(spec.name)

    def delete(self, topics: Iterable[str]) -> None:
        """Topics that do not exist, or that the cluster never deletes, are passed over."""
        states = [DeleteTopicsRequest.DeleteTopicState(name=topic) for topic in topics]
        harmless = (library.UnknownTopicOrPartitionError, library.TopicDeletionDisabledError)

        def attempt() -> None:
            request = DeleteTopicsRequest(topics=states, timeout_ms=_REQUEST_TIMEOUT_MS)
            for result in self._ask_controller(request).responses:
                if library.for_code(result.error_code) not in harmless:
                    raise_for(result.error_code, result.name)

        with translated("deleting topics", "Delete"):
            _retried(attempt)

    def setting(self, topic: str, name: str) -> str | None:
        """Such as that of "cleanup.policy". None if we may not look."""

        def attempt() -> str | None:
            resource = (_TOPIC_RESOURCE, topic, [name])
            [result] = self._ask(DescribeConfigsRequest(resources=[resource])).results
            if issubclass(library.for_code(result.error_code), library.AuthorizationError):
                return None
            raise_for(result.error_code, topic)
            return next((config.value for config in result.configs), None)

        with translated(f"reading the settings of {topic}"):
            return _retried(attempt)

    def bounds(self, topic: str, partitions: Iterable[int] | None = None) -> dict[int, Bounds]:
        """Of these partitions, or else of all."""
        wanted = None if partitions is None else [int(partition) for partition in partitions]
        with translated(f"asking for the offsets of {topic}", "Describe", topic=topic):
            return _retried(lambda: self._bounds(topic, wanted))

    def offsets_at(self, topic: str, time_ms: int) -> dict[int, int]:
        """For each partition, an offset before which no message is stamped so late."""

        def attempt() -> dict[int, int]:
            found: dict[int, int] = {}
            for leader, own in self._by_leader(topic, None).items():
                ends = self._offsets(leader, topic, own, _LATEST, committed=True)
                firsts = self._offsets(leader, topic, own, max(time_ms, 0), committed=True)
                found |= {p: firsts[p] if firsts[p] >= 0 else ends[p] for p in own}
            return found

        with translated(f"asking for the offsets of {topic}", "Describe", topic=topic):
            return _retried(attempt)

    def group_is_active(self, group: str) -> bool:
        return bool(self.group_members(group))

    def group_members(self, group: str) -> dict[str, str]:
        """Each member's id with its client id."""

        def attempt() -> dict[str, str]:
            [found] = self._ask_coordinator(group, DescribeGroupsRequest(groups=[group])).groups
            if found.error_code != library.GroupIdNotFoundError.errno:
                raise_for(found.error_code)
            return {member.member_id: member.client_id for member in found.members}

        with translated(f"looking up group {group}", "Describe", group=group):
            return _retried(attempt)

    def remove_members(self, group: str, member_ids: list[str]) -> None:
        def attempt() -> None:
            raise_for(self._ask_coordinator(group, leave_request(group, member_ids)).error_code)

        with translated(f"removing members from group {group}", group=group):
            _retried(attempt)

    def _metadata(self, topics: Sequence[str]) -> Any:
        named = [MetadataRequest.MetadataRequestTopic(name=topic) for topic in topics]
        return self._ask(MetadataRequest(topics=named, allow_auto_topic_creation=False))

    def _ask_controller(self, request: Any) -> Any:
        return self._ask(request, self._metadata([]).controller_id)

    def _ask_coordinator(self, group: str, request: Any) -> Any:
        found = self._ask(FindCoordinatorRequest(key=group, key_type=0, max_version=3))
        raise_for(found.error_code)
        return self._ask(request, found.node_id)

    def _create(self, specs: Sequence[TopicSpec]) -> None:
        request = CreateTopicsRequest(
            topics=[_creatable(spec) for spec in specs], timeout_ms=_REQUEST_TIMEOUT_MS
        )
        results = {result.name: result for result in self._ask_controller(request).topics}
        denied, plainer = [], []
        for spec in specs:
            result = results[spec.name]
            error = library.for_code(result.error_code)
            if error in (library.NoError, library.TopicAlreadyExistsError):
                continue
            if issubclass(error, library.AuthorizationError):
                denied.append(spec)
            elif error in _REFUSED_CONFIGS and spec.optional_configs:
                plainer.append(replace(spec, optional_configs={}))
            elif issubclass(error, library.RetriableError):
                raise error(result.error_message)
            else:
                reason = printable(result.error_message or error.message).rstrip(".")
                raise StreamsgdError(f"Kafka refused to create topic {spec}: {reason}.")
        if denied:
            raise Denied(
                "Kafka denied creating topics. Ask for the ACL Create on them, or for them to be "
                f"created, with Read and Write for this user: {'; '.join(map(str, denied))}."
            )
        if plainer:
            self._create(plainer)

    def _await_leaders(self, topic: str) -> None:
        """Metadata names a leader before that broker is ready, so each is asked something."""
        _retried(lambda: self._bounds(topic, None))

    def _by_leader(self, topic: str, partitions: Sequence[int] | None) -> dict[int, list[int]]:
        [found] = self._metadata([topic]).topics
        raise_for(found.error_code, topic)
        leaders = {part.partition_index: part.leader_id for part in found.partitions}
        led = defaultdict(list)
        for partition in leaders if partitions is None else partitions:
            if leaders.get(partition, -1) < 0:
                raise library.LeaderNotAvailableError(f"partition {partition} has no leader")
            led[leaders[partition]].append(partition)
        return led

    def _bounds(self, topic: str, partitions: Sequence[int] | None) -> dict[int, Bounds]:
        bounds: dict[int, Bounds] = {}
        for leader, own in self._by_leader(topic, partitions).items():
            # In this order, none of the three can overtake the next.
            starts = self._offsets(leader, topic, own, _EARLIEST, committed=False)
            stable_ends = self._offsets(leader, topic, own, _LATEST, committed=True)
            ends = self._offsets(leader, topic, own, _LATEST, committed=False)
            bounds |= {p: Bounds(starts[p], stable_ends[p], ends[p]) for p in own}
        return dict(sorted(bounds.items()))

    def _offsets(
        self, leader: int, topic: str, partitions: Sequence[int], which: int, committed: bool
    ) -> dict[int, int]:
        asked = ListOffsetsRequest.ListOffsetsTopic
        parts = [asked.ListOffsetsPartition(partition_index=p, timestamp=which) for p in partitions]
        request = ListOffsetsRequest(
            replica_id=-1,
            isolation_level=int(committed),
            topics=[asked(name=topic, partitions=parts)],
            min_version=2,
            max_version=7,
        )
        [answer] = self._ask(request, leader).topics
        for part in answer.partitions:
            raise_for(part.error_code, topic)
        return {part.partition_index: part.offset for part in answer.partitions}


def _creatable(spec: TopicSpec) -> Any:
    topic = CreateTopicsRequest.CreatableTopic
    configs = {**spec.optional_configs, **spec.configs}
    return topic(
        name=spec.name,
        num_partitions=spec.partitions,
        replication_factor=_CLUSTER_DEFAULT,
        configs=[topic.CreatableTopicConfig(name=k, value=str(v)) for k, v in configs.items()],
    )


def _retried[Result](attempt: Callable[[], Result]) -> Result:
    """Try again through passing faults, such as a change of leader, until the timeout."""
    deadline, pause_s = time.monotonic() + TIMEOUT_S, 0.005
    while True:
        try:
            return attempt()
        except library.RetriableError:
            if time.monotonic() + pause_s > deadline:
                raise
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.3, 0.25)
