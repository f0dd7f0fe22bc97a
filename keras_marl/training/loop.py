"""One call of `fit`: iterations, cut into episodes and epochs for the callbacks."""

import contextlib
import math
import time
import warnings
from typing import Any

import keras
import numpy as np

from keras_marl import backend
from keras_marl.algorithms.value import ValueLearner
from keras_marl.rollout.arena import Arena
from keras_marl.rollout.collector import Request
from keras_marl.rollout.ledger import Episodes
from keras_marl.training import evaluation
from keras_marl.training.counters import Stream
from keras_marl.training.engine import Engine
from keras_marl.training.epochs import EpochLog, Logs, Plan
from keras_marl.training.iteration import Iteration

# However short an epoch of steps is, a rollout need not be shorter than this for its sake.
_SHORTEST_CUT = 2048
_UNLIMITED = 2**31 - 1


class Fit:
    """The state of a running fit. Callbacks of this package reach it as `model._engine.fit`.

    Attributes:
        priorities: Alpha and beta of prioritized replay, or `None` to sample uniformly.
        interrupted: Whether something else has stepped the env, so that it must start anew.
    """

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        env: Any,
        num_envs: int | None,
        max_episode_length: int | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self.engine, self.plan, self.counters = engine, plan, engine.counters
        self._wanted_envs, self._limit, self._resources = num_envs, max_episode_length, resources
        self.priorities: tuple[float, float] | None = None
        self.validation: tuple[Arena, int] | None = None
        self.arena = self.open(env)
        self.interrupted = self._warned = False
        self._epoch_arenas: set[Arena] = set()  # where the present epoch's episodes were played
        self._iteration: Iteration | None = None
        if plan.unit == "episodes" and self.arena.simulator and not self.arena.simulator.can_end:
            raise ValueError(
                f"{type(self.arena.source).__name__} never ends, so no episode would finish. "
                "Give `steps` in place of `episodes`, or `max_episode_length`."
            )

    @property
    def position(self) -> int:
        """The episodes or steps of this fit so far."""
        counters = self.counters
        if self.plan.unit == "episodes":
            return counters.episodes - counters.first_episode
        return counters.steps - counters.first_step

    @property
    def progress(self) -> float:
        return min(self.position / self.plan.total, 1.0)

    @property
    def epoch_is_current(self) -> bool:
        """Whether this epoch has finished episodes, and all of them in the present env."""
        return self._epoch_arenas == {self.arena}

    def open(self, env: Any) -> Arena:
        """Opens an env until the end of the fit."""
        return self._resources.enter_context(self.engine.open(env, self._limit))

    def move_to(self, arena: Arena) -> None:
        """Goes on in another env from the next iteration."""
        self.engine.bind(arena.spec)
        self.arena, self.interrupted = arena, True

    def begin(self, resumed: bool) -> None:
        counters = self.counters
        if not resumed:
            counters.first_episode, counters.first_step = counters.episodes, counters.steps
        if not counters.schedule_length or not counters.steps:
            counters.schedule_unit, counters.schedule_length = self.plan.unit, self.plan.total

    def run(self, model: keras.Model, callbacks: keras.callbacks.CallbackList) -> Logs:
        """Trains until the plan is done or a callback stops it; returns the last epoch's logs."""
        plan, learners = self.plan, self.engine.roster.learners
        self._log = EpochLog({name: learner.statistics for name, learner in learners.items()})
        self._listeners = [c for c in callbacks.callbacks if hasattr(c, "on_episode_end")]
        epoch = self.position // plan.per_epoch if self.position < plan.total else plan.epochs
        logs: Logs = {}
        finished, reported, validated = None, 0, None
        while epoch < plan.epochs and not model.stop_training:
            callbacks.on_epoch_begin(epoch)
            end, batch, self._epoch_arenas = plan.end_of(epoch), 0, set()
            while True:
                if finished is not None:
                    reported = self._report(finished, reported, end)
                if self.position >= end or model.stop_training:
                    break
                callbacks.on_train_batch_begin(batch)
                finished, batch_logs = self._iterate()
                callbacks.on_train_batch_end(batch, batch_logs)
                batch, reported, validated = batch + 1, 0, None
            if finished is None:
                break
            if self.validation and validated is None:
                validated = self._validate(callbacks)
            logs = self._log.close(self._totals() | self._epsilons() | (validated or {}))
            callbacks.on_epoch_end(epoch, logs)
            epoch += 1
        return logs

    def _iterate(self) -> tuple[Episodes, Logs]:
        engine, counters, plan = self.engine, self.counters, self.plan
        started = time.perf_counter()
        iteration = self._prepare()
        num_envs, lineup = iteration.collector.num_envs, engine.roster.lineup
        length, episodes = iteration.collector.length, _UNLIMITED
        if iteration.flexible:
            episodes = plan.episodes_per_epoch
            if plan.unit == "steps":
                steps = min(max(plan.per_epoch, _SHORTEST_CUT), plan.total - self.position)
                length = min(length, math.ceil(steps / num_envs))
        key = backend.make_key(engine.seed, Stream.ITERATIONS, counters.iterations)
        request = Request(key, np.int32(length), np.int32(episodes), engine.epsilons(lineup))
        report, sums = iteration.run(request, self.priorities or (0.0, 0.0))

        self._steps_before, self._played_in = self.position, self.arena
        counters.iterations += 1
        counters.steps += int(report.stepped.sum())
        counters.updates += int(max(values["updates"] for values in sums.values()))
        finished = self._ledger.add(report)
        logs = self._log.add_iteration(
            report.rewards[report.stepped], sums, time.perf_counter() - started
        )
        if not math.isfinite(logs.get("loss", 0.0)) and not self._warned:
            self._warned = True
            warnings.warn(
                f"The loss is {logs['loss']} after {counters.steps:,} steps: training has diverged. "
                "Lower the learning rate, scale the rewards, or set `normalize_observations=True`.",
                stacklevel=2,
            )
        return finished, logs | self._totals()

    def _prepare(self) -> Iteration:
        """The iteration for the present env and priorities, with episodes under way."""
        engine = self.engine
        num_envs = self.arena.count_envs(self._wanted_envs)
        engine.bind(self.arena.spec)
        iteration = engine.iteration(self.arena, num_envs, self.priorities is not None)
        if iteration is not self._iteration or self.interrupted:
            self._iteration, self.interrupted = iteration, False
            seed = Stream.TRAINING_ENVS.seed(engine.seed, self.counters.iterations)
            iteration.start(self.arena, seed)
            self._ledger = engine.ledger(self.arena, engine.roster.lineup, num_envs)
        return iteration

    def _report(self, finished: Episodes, first: int, end: int) -> int:
        """Hands on the episodes from `first` that belong to the epoch; returns where it stopped."""
        if self.plan.unit == "episodes":
            last = min(len(finished.ends), first + end - self.position)
        elif end == self.plan.total:
            last = len(finished.ends)
        else:
            last = int(np.searchsorted(finished.ends, end - self._steps_before, side="right"))
        logs = {name: values[first:last] for name, values in finished.logs.items()}
        self._log.add_episodes(logs)
        if last > first:
            self._epoch_arenas.add(self._played_in)
        if not self._listeners:
            self.counters.episodes += last - first
            return last
        for values in zip(*(values.tolist() for values in logs.values())):
            self.counters.episodes += 1
            for listener in self._listeners:
                listener.on_episode_end(self.counters.episodes - 1, dict(zip(logs, values)))
        return last

    def _validate(self, callbacks: keras.callbacks.CallbackList) -> Logs:
        assert self.validation
        callbacks.on_test_begin()
        logs = evaluation.summarize(
            evaluation.play(self.engine, *self.validation, self.engine.seed)
        )
        callbacks.on_test_end(logs)
        return {f"val_{name}": value for name, value in logs.items()}

    def _totals(self) -> Logs:
        return {
            name: float(getattr(self.counters, name)) for name in ("episodes", "steps", "updates")
        }

    def _epsilons(self) -> Logs:
        steps, progress = self.counters.steps, self.counters.schedule_progress()
        return {
            f"epsilon/{name}": learner.epsilon(steps, progress)
            for name, learner in self.engine.roster.learners.items()
            if isinstance(learner, ValueLearner)
        }
