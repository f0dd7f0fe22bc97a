"""The interface of SMAC, the multi-agent layer over StarCraft II."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from keras_marl.envs.adapters.driver import Agent, Driver, Moment, settle, unpack

_NO_OP = 0


class SmacDriver(Driver):
    """One reward for the team, masks by method, and dead units that may only do nothing."""

    metrics = {"win": "last"}

    def spaces(self) -> dict[Agent, tuple[Any, Any]]:
        observations, infos, _ = self._look({})
        return {
            agent: (
                spaces.Box(-np.inf, np.inf, np.shape(observation), np.float32),
                spaces.Discrete(len(infos[agent]["action_mask"])),
            )
            for agent, observation in observations.items()
        }

    def state(self) -> Any:
        return self.env.get_state() if hasattr(self.env, "get_state") else None

    def reset(self, seed: int) -> Moment:
        self._reset_env(seed)
        described = self.env.get_env_info() if hasattr(self.env, "get_env_info") else {}
        self._limit = described.get("episode_limit") or getattr(self.env, "episode_limit", np.inf)
        self._age = 0
        observations, infos, alive = self._look({})
        self._agents = list(observations)
        self._acting: Sequence[Agent] = alive
        return Moment(observations, infos, alive)

    def step(self, actions: dict[Agent, Any], last: bool) -> Moment:
        sent = [actions.get(agent, _NO_OP) for agent in self._agents]
        reward, ended, info = unpack(self.env.step(sent), self.env, 3)
        self._age += 1
        info = dict(info or {})
        won = info["win"] = bool(info.pop("battle_won", False))
        # SMAC reports the limit as an ending, and says so only if `continuing_episode` is set.
        timed_out = info.pop("episode_limit", self._age >= self._limit) and not won
        observations, infos, alive = self._look(info)
        moment = settle(
            self._acting,
            () if ended and not timed_out else alive,
            observations,
            dict.fromkeys(self._agents, reward),
            {},
            {},
            infos,
            last or timed_out,
        )
        self._acting = moment.acting
        return moment

    def _look(self, info: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
        observations, infos, alive = {}, {}, []
        for index, observation in enumerate(self.env.get_obs()):
            agent, mask = f"agent_{index}", np.array(self.env.get_avail_agent_actions(index))
            observations[agent], infos[agent] = observation, info | {"action_mask": mask}
            if mask[_NO_OP + 1 :].any():
                alive.append(agent)
        return observations, infos, alive
