"""The base class of this package's callbacks."""

import keras


class Callback(keras.callbacks.Callback):
    """A Keras callback that is also told of each finished episode.

    A batch is one iteration: a rollout and the updates due after it. A callback that defines
    `get_state()`, a dict of JSON values and arrays, and `set_state(state)` is part of backups.

    Example:

    >>> class PrintReturns(Callback):
    ...     def on_episode_end(self, episode, logs):
    ...         print(episode, logs["return"])
    """

    def on_episode_end(self, episode: int, logs: dict[str, float]) -> None:
        """Called once for each episode, in order, after the iteration in which it finished.

        Args:
            episode: Its index from zero, over all of the trainer's fits.
            logs: Its returns, length and metrics.
        """
