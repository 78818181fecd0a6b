"""Coming to a plan from the first messages of a stream."""

from collections import Counter

import numpy as np

from streamsgd.engine.settings import Settings
from streamsgd.errors import StreamsgdError, quoted, suggestion
from streamsgd.features.encoder import NO_FEATURES, Encoder
from streamsgd.features.plan import TEXT_ID, Plan, decide
from streamsgd.features.profile import profile
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.table import Table

SAMPLE_MESSAGES = 1000  # doubled for as long as the sample can't tell
MOST_HELD_MESSAGES = 256_000
MOST_HELD_BYTES = 64 << 20
_FEWEST_LABELLED = 100
_ENOUGH_TO_TELL_IDS = 32_000  # messages


class Sample:
    """What the first messages say, so far."""

    def __init__(self, table: Table, settings: Settings) -> None:
        self._settings, self._table = settings, table
        self._frame = unwrapped(table, settings).frame
        profiles = profile([self._frame])
        self._labelled = profiles[settings.target].present if settings.target in profiles else 0
        self.plan, self.knows_loss = decide(profiles, settings, settings.loss, whole=False)
        # Thousands of categories look like ids at first. Values that repeat give them away.
        ids = [profiles[name] for name, role in self.plan.roles.items() if role == TEXT_ID]
        repeats = any(found.distinct < 0.97 * found.sampled for found in ids)
        self._knows_ids = not repeats or table.rows >= _ENOUGH_TO_TELL_IDS
        self._encoded = Encoder(settings, self.plan, {}).encode(table)

    @property
    def is_enough(self) -> bool:
        return self.knows_loss and self._knows_ids and self._labelled >= _FEWEST_LABELLED

    @property
    def is_learnable(self) -> bool:
        return bool(np.size(self._encoded.rows))

    def final_plan(self) -> Plan:
        """The plan to take when no more messages can be held."""
        if not self.knows_loss:
            raise StreamsgdError(
                f"{quoted(self._settings.target)} has had one value in {self._table.rows:,} "
                "messages, so the loss can't be chosen. Name it with --loss."
            )
        return self.plan

    def failure(self) -> StreamsgdError:
        """Why nothing can be learned."""
        target, rejected = self._settings.target, self._encoded.rejected
        reason, _ = (Counter(rejected.values()).most_common(1) or [("they are all skipped", 0)])[0]
        if self._frame.width and not self._labelled:
            hint = suggestion(target, self._frame.columns)
            reason = f"none has the target {quoted(target)}. {hint}".removesuffix(".")
        elif reason == NO_FEATURES and len(rejected) < self._table.rows:
            reason = (
                "the features and the target arrive in separate messages. Join them upstream: see "
                '"Joining features and labels" in docs/your-topic.md'
            )
        elif reason == NO_FEATURES:
            reason = f"they have the target and no usable feature{unused(self.plan)}"
        ending = "" if reason.endswith("?") else "."
        return StreamsgdError(
            f"None of the first {self._table.rows:,} messages can be learned: {reason}{ending}"
        )


def unused(plan: Plan) -> str:
    reasons = [f"{quoted(n)}: {r.reason}" for n, r in plan.roles.items() if r.kind == "ignored"]
    return f" ({'; '.join(reasons[:5])})" if reasons else ""
