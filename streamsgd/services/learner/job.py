"""What a learner is asked to do, and what it tells of itself."""

import time
from dataclasses import dataclass, field

from streamsgd.engine.settings import Settings
from streamsgd.services.learner.owner import Owner
from streamsgd.store.topics import Topics


@dataclass(frozen=True)
class LearnerJob:
    topics: Topics
    settings: Settings
    until_idle: bool = False
    accept_gap: bool = False
    checkpoint_interval_s: float = 0.25


@dataclass
class Status:
    """What a learner is doing, for health checks and metrics in other threads."""

    outage: str | None = None
    outages: int = 0
    commits: int = 0
    alive_s: float = field(default_factory=time.monotonic)
    owners: dict[int, Owner] = field(default_factory=dict)
