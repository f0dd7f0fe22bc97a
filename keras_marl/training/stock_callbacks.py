"""What Keras's own callbacks expect of a model, for a trainer that has no `compile`."""

import math
from collections.abc import Sequence
from typing import Any

import keras

_HIGHER_IS_BETTER = ("return", "reward", "success", "win", "pipes")
_LOWER_IS_BETTER = ("loss", "collisions", "stalls", "distance")


class Optimizers:
    """All teams' optimizers, as `model.optimizer`."""

    built = True

    def __init__(self, optimizers: Sequence[keras.optimizers.Optimizer]) -> None:
        self.optimizers = list(optimizers)

    @property
    def iterations(self) -> Any:
        # The last is a critic's where there is one, which is never delayed.
        return self.optimizers[-1].iterations if self.optimizers else 0


def read_callbacks(callbacks: Any) -> list[keras.callbacks.Callback]:
    """The callbacks as a list, each with the direction of what it monitors settled."""
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    listed = [callback for callback in listed if callback is not None]
    for callback in listed:
        if not isinstance(callback, keras.callbacks.Callback):
            raise TypeError(
                f"`callbacks` must hold Keras callback objects. Received: {callback!r}."
            )
        # ModelCheckpoint has a default monitor that it reads only with `save_best_only`.
        if _monitors(callback) and callback.mode == "auto":
            callback.mode = _direction(callback)
    return listed


def guard_against_nan(callbacks: Sequence[keras.callbacks.Callback]) -> None:
    """Without a best value, the first becomes the best, and a NaN could never be beaten."""
    for callback in callbacks:
        if _monitors(callback) and getattr(callback, "best", 0.0) is None:
            callback.best = -math.inf if callback.mode == "max" else math.inf


def _monitors(callback: keras.callbacks.Callback) -> bool:
    stock = keras.callbacks.EarlyStopping | keras.callbacks.ReduceLROnPlateau
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        return bool(callback.save_best_only)
    return isinstance(callback, stock)


def _direction(callback: keras.callbacks.Callback) -> str:
    name = callback.monitor.removeprefix("val_").split("/")[0]
    if name.endswith(_LOWER_IS_BETTER):
        return "min"
    if name in _HIGHER_IS_BETTER:
        return "max"
    raise ValueError(
        f"{type(callback).__name__} monitors {callback.monitor!r}, and cannot know whether more of "
        "it is better. Give it `mode='max'` or `mode='min'`."
    )
