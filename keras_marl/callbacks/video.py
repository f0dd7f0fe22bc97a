"""Episodes as GIFs."""

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image

from keras_marl import checks
from keras_marl.envs import drawing, registry
from keras_marl.envs.adapters import is_instance
from keras_marl.envs.adapters.registered import find_factory
from keras_marl.rollout.recording import Recording
from keras_marl.saving import atomic

_LONGEST_SIDE = 600  # of another env's picture, since all frames are in memory together


class VideoRecorder(keras.callbacks.Callback):
    """Plays a greedy episode every so often, and writes it as `<directory>/ep<k>.gif`.

    Built-in envs are drawn, with messages and attention as lines between agents. Other envs use
    their own `render`, so they need `render_mode="rgb_array"`; a registered id is given that.
    Every video starts from the same seed.

    Args:
        directory: Where to write.
        every: Training episodes between videos. There is also one at the end of the fit.
        env: The env to film; by default the one being trained in.
        fps: Steps shown each second.
        max_steps: Steps after which a video is cut off.

    Example:

    >>> trainer.fit("spread", episodes=200, callbacks=[VideoRecorder("videos", every=100)])
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every: int = 1000,
        env: Any = None,
        fps: float = 10,
        max_steps: int = 500,
    ) -> None:
        super().__init__()
        self.directory, self.env = atomic.folder("directory", directory), env
        self.every = checks.count("every", every)
        self.fps = checks.positive("fps", fps, 50)
        self.max_steps = checks.count("max_steps", max_steps)

    def on_train_begin(self, logs: Any = None) -> None:
        atomic.prepare_folder(self.directory, "ep*.gif")
        self._filmed: int | None = None
        next(frames(self._record(1)))  # refuses now an env that cannot be shown

    def on_episode_end(self, episode: int, logs: Any = None) -> None:
        if (episode + 1) % self.every == 0:
            self._film(episode + 1)

    def on_train_end(self, logs: Any = None) -> None:
        if self._filmed != (episodes := self.model._engine.counters.episodes):
            self._film(episodes)

    def _film(self, episodes: int) -> None:
        self._filmed = episodes
        write_gif([self._record(self.max_steps)], self.directory / f"ep{episodes}.gif", self.fps)

    def _record(self, most_steps: int) -> Recording:
        engine = self.model._engine
        env = for_rendering(engine.fit.arena.source if self.env is None else self.env)
        return engine.record(env, engine.fit.limit, engine.seed, most_steps, render=True)


def for_rendering(env: Any) -> Any:
    """An id or a function as one that asks for `render_mode="rgb_array"`, if the env takes it."""
    if is_instance(env) or env in registry.names():
        return env
    factory = find_factory(env) if isinstance(env, str) else env

    def make() -> Any:
        try:
            return factory(render_mode="rgb_array")  # type: ignore[call-arg]
        except (TypeError, ValueError):
            return factory()

    return make


def write_gif(recordings: Sequence[Recording], path: Path, fps: float) -> Path:
    """Writes episodes one after another, holding the last frame of each for a second."""
    pictures, durations = [], []
    for recording in recordings:
        own = [
            frame.quantize(128, Image.Quantize.MAXCOVERAGE, 0, None, Image.Dither.NONE)
            for frame in frames(recording)
        ]
        pictures += own
        durations += [*[round(1000 / fps)] * (len(own) - 1), 1000]
    gif = io.BytesIO()
    pictures[0].save(
        gif, "GIF", save_all=True, append_images=pictures[1:], duration=durations, loop=0
    )
    atomic.write_bytes(path, gif.getvalue())
    return path


def frames(recording: Recording) -> Iterator[Image.Image]:
    """A picture of each moment, under the step and the return so far."""
    env, positions, alive = recording.env, recording.positions, recording.alive
    titles = list(_titles(recording))
    if env is None or hasattr(env, "render"):
        renders = recording.renders if env is None else map(env.render, recording.states)
        for render, title in zip(renders, titles):
            picture = Image.fromarray(np.asarray(render).astype(np.uint8)).convert("RGB")
            picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            yield drawing.titled(picture, title)
        return
    if positions is None:
        raise ValueError(
            f"{type(env).__name__} cannot be drawn. Give it `positions(state)`, or a method "
            "`render(state)` that returns an RGB array for one env's state."
        )
    extent = drawing.extent_of(env, positions)
    # Nothing passes between agents at the last moment, but the legend stays.
    last = [None if x is None else np.zeros_like(x) for x in recording.contacts[-1]]
    for moment, (_, *lines) in enumerate([*recording.contacts, last]):
        state, title = recording.states[moment], f"{type(env).__name__}   {titles[moment]}"
        yield drawing.draw(env, state, positions[moment], alive[moment], extent, title, *lines)


def _titles(recording: Recording) -> Iterator[str]:
    spec, rewards = recording.spec, np.array(recording.rewards)
    sides = spec.teams if len(spec.teams) > 1 else [("return", spec.agents)]
    members = {name: [spec.agents.index(agent) for agent in agents] for name, agents in sides}
    for step, returns in enumerate(np.cumsum([0 * rewards[0], *rewards], axis=0)):
        scores = (f"{name} {returns[own].mean():z.1f}" for name, own in members.items())
        yield "   ".join([f"step {step}", *scores])
