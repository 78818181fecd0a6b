"""Settings of the interpreter and the process that suit a long-running learner."""

import ctypes
import gc
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare_process() -> None:
    gc.freeze()  # the libraries' objects are here to stay, and need not be searched again
    # Decoding and network threads hand the interpreter over for moments at a time. At the usual
    # 5 ms, each would wait longer for it than it then needs it.
    sys.setswitchinterval(0.0005)
    if platform.libc_ver()[0] == "glibc":
        # Or each batch's arrays are fresh pages from the kernel, at a fault for every 4 KiB.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    if sys.platform != "win32":
        import resource

        # Each partition has its own producer, and that has five descriptors.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 8192 if hard == resource.RLIM_INFINITY else min(hard, 8192)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
