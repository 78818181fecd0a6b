"""The base of everything that a checkpoint holds."""

import base64
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from streamsgd.compiled import Floats, Ints


def load_array(value: Any) -> Floats:
    if isinstance(value, np.ndarray):
        return value
    array, texts = np.zeros(value["shape"]), value["float64"].split(" ")
    for row, text in zip(array.reshape(len(texts), -1), texts, strict=True):
        stored = np.frombuffer(base64.b64decode(text), "<f8")
        row[: len(stored)] = stored
    return array


def dump_array(array: Floats) -> dict[str, Any]:
    """Base64 for each row, without its last zeros: a category has few of a number's statistics."""
    rows = (row.tobytes().rstrip(b"\0") for row in np.atleast_2d(array).astype("<f8", copy=False))
    texts = (base64.b64encode(row + bytes(-len(row) % 8)) for row in rows)
    return {"shape": array.shape, "float64": b" ".join(texts).decode()}


Array = Annotated[Floats, PlainValidator(load_array), PlainSerializer(dump_array)]
Indexes = Annotated[
    Ints,
    PlainValidator(lambda value: np.asarray(value, np.int64)),
    PlainSerializer(np.ndarray.tolist),
]


class State(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings", defer_build=True)

    __setattr__ = object.__setattr__  # nothing is validated then, and pydantic's takes far longer

    def clone(self) -> Self:
        """A copy that shares nothing mutable; several times quicker than a deep copy."""
        twin, fields = object.__new__(type(self)), self.__dict__.copy()
        for name, value in fields.items():
            if isinstance(value, (np.ndarray, list, dict)):
                fields[name] = value.copy()
            elif State in type(value).__mro__:  # `isinstance` takes pydantic far longer
                fields[name] = value.clone()
        twin.__setstate__(self.__getstate__() | {"__dict__": fields})
        return twin


def widened(array: Floats, at: int, count: int) -> Floats:
    """The array with `count` new slots before slot `at` of its last axis."""
    new = np.zeros((*array.shape[:-1], count))
    return np.concatenate((array[..., :at], new, array[..., at:]), axis=-1)
