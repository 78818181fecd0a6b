import numba


def callable_(part):
    """A part of kernels, compiled so that Python can call it."""
    return numba.njit(part.py_func, error_model="numpy")
