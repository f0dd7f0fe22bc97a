"""Runs: train into a folder, then evaluate, plot, play and analyze it, as the command does."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Run", "analyze", "cross_play", "evaluate", "play", "plot", "read_settings", "train"]

if TYPE_CHECKING:
    from keras_marl.experiments.judging import cross_play, evaluate
    from keras_marl.experiments.plotting import plot
    from keras_marl.experiments.runs import Run
    from keras_marl.experiments.settings import read_settings
    from keras_marl.experiments.training import train
    from keras_marl.experiments.watching import analyze, play

# Names load on first use, so that reading and plotting runs does not wait for TensorFlow.
_HOMES = {
    "Run": "runs",
    "analyze": "watching",
    "cross_play": "judging",
    "evaluate": "judging",
    "play": "watching",
    "plot": "plotting",
    "read_settings": "settings",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
