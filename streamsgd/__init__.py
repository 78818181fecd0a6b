"""An online learner on Apache Kafka."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamsgd.api.model import Model

__version__ = "0.1.0"
__all__ = ["Model", "__version__"]


def __getattr__(name: str) -> object:
    """`Model` brings NumPy, Numba and Polars with it, which `streamsgd --help` must not await."""
    if name != "Model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from streamsgd.api.model import Model

    return Model
