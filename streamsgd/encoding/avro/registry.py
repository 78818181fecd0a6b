"""A Schema Registry, asked through Confluent's HTTP interface for the schema behind an id."""

from collections.abc import Mapping
from typing import Self

from streamsgd.errors import StreamsgdError


class RegistryUnavailable(StreamsgdError):
    """The registry gave no answer. Nothing is wrong with the messages: try them again later."""


class Registry:
    @classmethod
    def from_properties(cls, url: str | None, properties: Mapping[str, str]) -> Self | None:
        return cls() if url or properties.get("schema.registry.url") else None
