"""Settings of the interpreter and the process that suit moving large batches."""

import ctypes
import gc
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_USUAL_GC_THRESHOLD = gc.get_threshold()[0]
_MALLOC_OPTIONS = {_M_TRIM_THRESHOLD: 256 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_ARENA_MAX: 1}


def prepare_libraries() -> None:
    """What should hold before NumPy and Polars are first imported."""
    gc.set_threshold(100_000)  # importing makes many objects, and hardly any garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # unused, its threads would only spin
    # Polars keeps what it frees for the next batch, as `prepare_process` makes glibc do.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:5000")


def prepare_process() -> None:
    gc.freeze()  # the libraries' objects are here to stay, and need not be searched again
    gc.set_threshold(_USUAL_GC_THRESHOLD)
    # Decoding and network threads hand the interpreter over for moments at a time. At the usual
    # 5 ms, each would wait longer for it than it then needs it.
    sys.setswitchinterval(0.0005)
    if platform.libc_ver()[0] == "glibc":
        # Or each batch's arrays are fresh pages from the kernel, at a fault for every 4 KiB.
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
    if sys.platform != "win32":
        import resource

        # Each partition has its own producer, and that has five descriptors.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 8192 if hard == resource.RLIM_INFINITY else min(hard, 8192)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
