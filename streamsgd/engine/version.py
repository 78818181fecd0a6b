"""A model's version: its generation, and how far each partition has read."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.errors import UsageError, quoted


class Version(NamedTuple):
    generation: int
    offsets: tuple[int, ...]

    @classmethod
    def of(cls, checkpoints: Iterable[Checkpoint]) -> Version:
        known = {c.position.partition: c.position for c in checkpoints}
        offsets = (known[p].next_offset if p in known else 0 for p in range(max(known) + 1))
        return cls(min(position.generation for position in known.values()), tuple(offsets))

    @classmethod
    def parse(cls, text: str) -> Version:
        match = re.fullmatch(r"g(\d{1,9})-(\d{1,18}(\.\d{1,18})*)", text.strip())
        if not match:
            raise UsageError(
                f"{quoted(text)} is no model version. They look like g0-5000, and `streamsgd "
                "history` lists them."
            )
        return cls(int(match[1]), tuple(map(int, match[2].split("."))))

    def offset(self, partition: int) -> int:
        return self.offsets[partition] if partition < len(self.offsets) else 0

    def __str__(self) -> str:
        return f"g{self.generation}-{'.'.join(map(str, self.offsets))}"
