"""Built-in environments, and the tools to write and check one's own."""

import importlib
from typing import TYPE_CHECKING, Any

from keras_marl.envs.base import CompiledEnv, Transition
from keras_marl.envs.registry import make, names

__all__ = ["CompiledEnv", "Transition", "check", "make", "names", "to_pettingzoo"]

if TYPE_CHECKING:
    from keras_marl.envs.checking import check
    from keras_marl.envs.parallel_view import to_pettingzoo

# These load on first use, so that listing the envs does not wait for TensorFlow.
_HOMES = {"check": "checking", "to_pettingzoo": "parallel_view"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
