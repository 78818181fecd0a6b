"""The JSON format: objects, bare or in Kafka Connect's wrapper."""

import numpy as np

from streamsgd.compiled import Ints
from streamsgd.formats.json import connect
from streamsgd.formats.json.plain import parse_object
from streamsgd.formats.messages import Messages
from streamsgd.formats.records import flatten
from streamsgd.formats.table import Fields, Table, joined


class Json:
    def fields(self, body: bytes) -> Fields | None:
        message = parse_object(body)
        return connect.payload_of(message) if connect.is_wrapped(message) else flatten(message)

    def read(self, bodies: Messages) -> tuple[Table, Ints]:
        parts, left = [], []
        for wrapper, rows in connect.by_wrapper(bodies):
            own = bodies.only(rows)
            table, is_right = wrapper.read(own) if wrapper else connect.read_bare(own)
            parts.append((rows, table))
            left.append(rows[~is_right])
        return joined(parts, len(bodies)), np.concatenate(left)
