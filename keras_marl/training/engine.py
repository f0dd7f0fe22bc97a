"""All that a trainer keeps between calls, out of the reach of Keras's attribute tracking."""

import random
import signal
from pathlib import Path
from typing import Any

import numpy as np

from keras_marl import backend, checks
from keras_marl.communication import Channel
from keras_marl.players import Lineup
from keras_marl.policy import Policy
from keras_marl.replay.buffer import Replay
from keras_marl.rollout.arena import Arena, Cache
from keras_marl.rollout.ledger import Ledger
from keras_marl.rollout.recording import Recorder, Recording
from keras_marl.saving import networks
from keras_marl.training import capture
from keras_marl.training.counters import Counters, Stream
from keras_marl.training.iteration import Iteration
from keras_marl.training.roster import Roster
from keras_marl.types import EnvSpec


class Engine:
    def __init__(self, algorithm: Any, seed: int | None, normalize_observations: bool) -> None:
        self.algorithm, self.normalize = algorithm, normalize_observations
        self.seeded = seed is not None
        self.seed = random.randrange(2**31) if seed is None else seed
        self.counters = Counters()
        self.replays: dict[int | None, Replay] = {}
        self.evaluators = Cache(8)
        self.fit: Any = None  # the fit that is running
        self.signal: signal.Signals | None = None  # what has stopped the latest fit
        # By backup folder, the steps at which the last fit that was backed up there finished.
        self.finished_backups: dict[Path, int] = {}
        self._roster: Roster | None = None
        self._simulators = Cache(8)
        # Only the latest: another would hold on to a replay that this one has replaced.
        self._iterations = Cache(1)

    @property
    def bound(self) -> bool:
        return self._roster is not None

    @property
    def roster(self) -> Roster:
        if self._roster is None:
            raise ValueError(
                "This trainer has no weights yet, since their sizes come from an env. "
                "Call `trainer.build(env)` or `trainer.fit(env, ...)` first."
            )
        return self._roster

    @property
    def programs(self) -> list[backend.Compiled]:
        """What has been compiled for training, the program that learns first."""
        return [
            p for _, iteration in self._iterations.entries for p in iteration.collector.programs
        ]

    def open(self, env: Any, max_episode_length: int | None = None) -> Arena:
        if max_episode_length is not None:
            max_episode_length = checks.count("max_episode_length", max_episode_length)
        arena = Arena(env, max_episode_length, self._simulators)
        if self.fit is not None and arena.shares_env_with(self.fit.arena):
            self.fit.interrupted = True  # opening has reset it
        return arena

    def bind(self, spec: EnvSpec) -> None:
        """Creates the weights, or moves the teams with their weights to another env."""
        if self._roster is None or self._roster.env_spec != spec:
            self.adopt(self.roster_for(spec))

    def adopt(self, roster: Roster) -> None:
        self._roster = roster
        for learner in roster.learners.values():
            roles = learner.parts.networks
            for role in roles:
                for online, target in zip(roles[role], roles.get(f"target_{role}", ())):
                    networks.set_target(online, target)

    def actor_files(self) -> dict[int, dict[str, Any]]:
        """By each learning agent's index, the contents of its file."""
        return capture.actors(self.roster, self.counters)

    def roster_for(self, spec: EnvSpec) -> Roster:
        return Roster(self.algorithm, spec, self.seed, self.normalize, self._roster)

    def iteration(self, arena: Arena, num_envs: int, prioritized: bool) -> Iteration:
        return self._iterations.get(
            (
                self.roster,
                arena.simulator,
                num_envs,
                prioritized,
                arena.workers and arena.workers.mode,
            ),
            lambda: Iteration(self.roster, arena, num_envs, prioritized, self.replays),
        )

    def epsilons(self, lineup: Lineup) -> np.ndarray:
        """For each player, the present probability of a random action."""
        steps, progress = self.counters.steps, self.counters.schedule_progress()
        learners = [self.roster.learners.get(player.name) for player in lineup.players]
        return np.array([x.epsilon(steps, progress) if x else 0.0 for x in learners], "float32")

    def ledger(self, arena: Arena, lineup: Lineup, num_envs: int) -> Ledger:
        agents = arena.spec.agents
        groups = {agent: [index] for index, agent in enumerate(agents)}
        groups |= {team.name: team.members for team in self.roster.teams_in(arena.spec)}
        return Ledger(len(agents), groups, {**arena.metrics, **lineup.metrics}, num_envs)

    def policy(self, spec: EnvSpec, greedy: bool, channel: Channel | None, seed: int) -> Policy:
        lineup = self.roster.lineup_in(spec, greedy, channel)
        key = backend.make_key(seed, Stream.POLICY)
        return Policy(lineup, self.acting_epsilons(lineup, greedy), key)

    def record(
        self,
        env: Any,
        max_episode_length: int | None,
        seed: int,
        most_steps: int,
        render: bool = False,
        greedy: bool = True,
        episode: int = 0,
    ) -> Recording:
        """One episode in all detail, which is not a training one."""
        with self.open(env, max_episode_length) as arena:
            recorder = self.evaluators.get(
                (Recorder, arena.spec, arena.simulator, greedy),
                lambda: Recorder(self.roster.lineup_in(arena.spec, greedy, None), arena.simulator),
            )
            epsilons = self.acting_epsilons(recorder.lineup, greedy)
            seed = Stream.EVALUATION.seed(seed, episode)
            return recorder.record(arena, seed, epsilons, most_steps, render)

    def acting_epsilons(self, lineup: Lineup, greedy: bool) -> np.ndarray:
        # Zeros and not `None`, since a fixed opponent may be one that samples.
        return self.epsilons(lineup) * np.float32(not greedy)
