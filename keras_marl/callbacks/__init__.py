"""Callbacks for `fit`. Keras's own work too."""

from keras_marl.callbacks.base import Callback
from keras_marl.callbacks.curriculum import Curriculum
from keras_marl.callbacks.priorities import PrioritizedReplay

__all__ = ["Callback", "Curriculum", "PrioritizedReplay"]
