"""How the sequential loops are compiled, and the array types that they take."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Codes = NDArray[np.int32]
Flags = NDArray[np.bool_]
Bytes = NDArray[np.uint8]

# For one kernel to pass to another, which Numba would compile once more for each plain literal.
YES, NO, ZERO = cast(bool, np.True_), cast(bool, np.False_), cast(int, np.int64(0))

Step = Callable[[], object]  # a kernel that is bound to its arguments
Bind = Callable[..., Callable[[], Any]]  # `partial`, or `unchecked`

# No fastmath: reordered arithmetic would give other bits on another processor. The GIL is
# released because the Kafka client's heartbeats need it. Kernels allocate nothing, so Numba's
# reference counting (`_nrt`), which costs more than a small update does, is off.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _digest_of_kernels() -> str:
    """Of this file and all that import it, where the kernels and their constants are."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(b"".join(s for s in sources if b"streamsgd.compiled" in s)).hexdigest()


_VERSION = f"{numba.__version__} {_digest_of_kernels()}"


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        """Numba looks only at a kernel's own file, so after an upgrade it could run old callees."""
        super().__init__(function)
        self._cache_file._version = _VERSION

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first set up its whole compiler, which takes a quarter second.

        Machine code needs only the runtime's symbols. If there is none, compiling sets up the rest.
        """
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a loop over arrays that its caller has allocated."""
    compiled: Any = numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    compiled._cache = _Cache(function)
    return cast(Function, compiled)


def unchecked(function: Any, *arguments: Any) -> Callable[[], Any]:
    """Like `partial`, for a kernel that is called often: the types are looked at only this once."""
    return partial(function.compile(tuple(map(numba.typeof, arguments))), *arguments)


class _Part(CPUDispatcher):  # type: ignore[misc]
    """It is compiled with no way in from Python, which would take as long again to compile."""

    def __call__(self, *arguments: Any) -> Any:
        return self.py_func(*arguments)


def routine[Function: Callable[..., Any]](function: Function, **options: bool) -> Function:
    """Compile a part of kernels. Python calls it as it is, uncompiled."""
    compiled: Any = numba.njit(no_cpython_wrapper=True, **options, **_OPTIONS)(function)
    compiled.__class__ = _Part
    return cast(Function, compiled)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """The same, for a step that they take once per row."""
    return routine(function, forceinline=True)
