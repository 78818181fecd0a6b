"""Eight floats that kernels compute with side by side.

A row is too short for the compiler's own vectorising to pay. Each lane here is ordinary IEEE
arithmetic in a fixed order, so the bits are the same however many lanes a processor takes at once.
The instructions work only inside kernels, and only on contiguous arrays.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from streamsgd.compiled import Floats

LANES = 8


class Lanes(Protocol):
    """A float stands for itself in every lane. A comparison gives an int with a bit for each."""

    def __add__(self, other: "Lanes | float") -> "Lanes": ...
    def __sub__(self, other: "Lanes | float") -> "Lanes": ...
    def __mul__(self, other: "Lanes | float") -> "Lanes": ...
    def __gt__(self, other: "Lanes | float") -> int: ...
    def __eq__(self, other: "Lanes | float") -> int: ...  # type: ignore[override]


def load(array: Floats, at: int) -> Lanes:
    """The values from `at` on, with zeros past the end."""
    raise NotImplementedError


def store(array: Floats, at: int, lanes: Lanes) -> None:
    """Write from `at` on, as far as the array goes."""
    raise NotImplementedError


def load_whole(array: Floats, at: int) -> Lanes:
    """Quicker, for an array that has room for all the lanes."""
    raise NotImplementedError


def store_whole(array: Floats, at: int, lanes: Lanes) -> None:
    raise NotImplementedError


def prefetch(array: Floats, at: int) -> None:
    """Ask for a place to be brought into the cache. It may lie past the end."""
    raise NotImplementedError


def where(bits: int, chosen: Lanes, otherwise: Lanes | float) -> Lanes:
    raise NotImplementedError


def repeated(value: float) -> Lanes:
    raise NotImplementedError


def total(lanes: Lanes) -> float:
    """The sum: of each lane and the fourth after it, then the second, and then the next."""
    raise NotImplementedError


def padded_zeros(rows: int, width: int) -> Floats:
    """With rows that are at least so wide, and have room for whole lanes."""
    return np.zeros((rows, width + -width % LANES))


# The rest tells Numba which LLVM code each instruction is.


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES = _LanesType("Lanes")
_VECTOR, _MASK = ir.VectorType(ir.DoubleType(), LANES), ir.VectorType(ir.IntType(1), LANES)
_BITS, _I32, _I64 = ir.IntType(LANES), ir.IntType(32), ir.IntType(64)
register_model(_LanesType)(partial(models.PrimitiveModel, be_type=_VECTOR))


def _define(function: Any, result: Any, emit: Callable[..., Any], *kinds: Any) -> None:
    """`function` of arguments of these kinds is the code that `emit` builds."""

    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, given: Any, _: Any) -> Any:
            fits = len(given) == len(kinds) and all(map(isinstance, given, kinds))
            return result(*given) if fits and getattr(given[0], "is_contig", True) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, *rest = values
        if kinds[0] is types.Array:
            first = context.make_array(signature.args[0])(context, builder, first)
        return emit(builder, first, *rest)

    infer_global(function)(Typing)
    lower_builtin(function, *kinds)(lower)


def _repeated(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))


def _address(builder: Any, array: Any, at: Any) -> Any:
    return builder.bitcast(builder.gep(array.data, [at]), _VECTOR.as_pointer())


def _load_whole(builder: Any, array: Any, at: Any) -> Any:
    return builder.load(_address(builder, array, at), align=8)


def _store_whole(builder: Any, array: Any, at: Any, lanes: Any) -> None:
    builder.store(lanes, _address(builder, array, at), align=8)


def _within(builder: Any, array: Any, at: Any) -> tuple[Any, Any]:
    """Which lanes the array has room for, and whether that is all: a mask can be slow."""
    room, lanes = builder.sub(array.nitems, at), ir.VectorType(_I64, LANES)(list(range(LANES)))
    mask = builder.icmp_signed("<", lanes, _repeated(builder, room))
    return mask, builder.icmp_signed(">=", room, _I64(LANES))


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _load(builder: Any, array: Any, at: Any) -> Any:
    mask, is_whole = _within(builder, array, at)
    result = cgutils.alloca_once(builder, _VECTOR)
    with builder.if_else(is_whole) as (whole, part):
        with whole:
            builder.store(_load_whole(builder, array, at), result)
        with part:
            arguments = _address(builder, array, at), _I32(8), mask, _VECTOR(None)
            builder.store(_call(builder, "llvm.masked.load.v8f64.p0", _VECTOR, *arguments), result)
    return builder.load(result)


def _store(builder: Any, array: Any, at: Any, lanes: Any) -> None:
    mask, is_whole = _within(builder, array, at)
    with builder.if_else(is_whole) as (whole, part):
        with whole:
            _store_whole(builder, array, at, lanes)
        with part:
            arguments = lanes, _address(builder, array, at), _I32(8), mask
            _call(builder, "llvm.masked.store.v8f64.p0", ir.VoidType(), *arguments)


def _prefetch(builder: Any, array: Any, at: Any) -> None:
    address = builder.bitcast(builder.gep(array.data, [at]), cgutils.voidptr_t)
    for_reading, second_level, of_data = _I32(0), _I32(2), _I32(1)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, second_level, of_data)


def _where(builder: Any, bits: Any, chosen: Any, otherwise: Any) -> Any:
    mask = builder.bitcast(builder.trunc(bits, _BITS), _MASK)
    return builder.select(mask, chosen, _repeated(builder, otherwise))


def _total(builder: Any, lanes: Any) -> Any:
    for apart in (4, 2, 1):
        partners = ir.VectorType(_I32, LANES)([lane ^ apart for lane in range(LANES)])
        lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, partners))
    return builder.extract_element(lanes, _I32(0))


def _arithmetic(name: str, builder: Any, left: Any, right: Any) -> Any:
    return getattr(builder, name)(left, _repeated(builder, right))


def _comparison(sign: str, builder: Any, left: Any, right: Any) -> Any:
    mask = builder.fcmp_ordered(sign, left, _repeated(builder, right))
    return builder.zext(builder.bitcast(mask, _BITS), _I64)


_define(repeated, _LANES, _repeated, types.Float)
_define(total, types.float64, _total, _LanesType)
_define(load, _LANES, _load, types.Array, types.Integer)
_define(load_whole, _LANES, _load_whole, types.Array, types.Integer)
_define(store, types.none, _store, types.Array, types.Integer, _LanesType)
_define(store_whole, types.none, _store_whole, types.Array, types.Integer, _LanesType)
_define(prefetch, types.none, _prefetch, types.Array, types.Integer)
for _kind in (_LanesType, types.Float):
    _define(where, _LANES, _where, types.Integer, _LanesType, _kind)
    _define(operator.add, _LANES, partial(_arithmetic, "fadd"), _LanesType, _kind)
    _define(operator.sub, _LANES, partial(_arithmetic, "fsub"), _LanesType, _kind)
    _define(operator.mul, _LANES, partial(_arithmetic, "fmul"), _LanesType, _kind)
    _define(operator.gt, types.int64, partial(_comparison, ">"), _LanesType, _kind)
    _define(operator.eq, types.int64, partial(_comparison, "=="), _LanesType, _kind)
