"""Settings of the interpreter and the process that suit a long-running learner."""

import gc
import sys


def prepare_process() -> None:
    gc.freeze()  # the libraries' objects are here to stay, and need not be searched again
    # Decoding and network threads hand the interpreter over for moments at a time. At the usual
    # 5 ms, each would wait longer for it than it then needs it.
    sys.setswitchinterval(0.0005)
    if sys.platform != "win32":
        import resource

        # Each partition has its own producer, and that has five descriptors.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 8192 if hard == resource.RLIM_INFINITY else min(hard, 8192)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
