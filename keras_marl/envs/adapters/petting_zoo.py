"""PettingZoo's two interfaces, recognised by their attributes and not by their base classes."""

import copy
from collections.abc import Mapping
from typing import Any

from keras_marl.envs.adapters.driver import Agent, Driver, Moment, settle, unpack


class _PettingZooDriver(Driver):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._present: list[Agent] = []

    def spaces(self) -> dict[Agent, tuple[Any, Any]]:
        agents = getattr(self.env, "possible_agents", None)
        if agents is None or isinstance(agents, set | frozenset):
            # Sorted, since the order of the env's dicts must not decide the agent axis.
            names = agents or self._present
            agents = sorted(names, key=lambda agent: (len(str(agent)), str(agent)))
        if len({str(agent) for agent in agents}) < len(agents):
            raise ValueError(f"`possible_agents` must list distinct names. Received: {agents}.")
        return {
            agent: (self._space("observation_space", agent), self._space("action_space", agent))
            for agent in agents
        }

    def _space(self, name: str, agent: Agent) -> Any:
        method = getattr(self.env, name, None)
        if callable(method):
            return method(agent)
        table = getattr(self.env, f"{name}s", None)
        if not isinstance(table, Mapping) or agent not in table:
            raise ValueError(
                f"{type(self.env).__name__} gives no {name.replace('_', ' ')} for {agent!r}. "
                f"Add a method `{name}(agent)`."
            )
        return table[agent]


class ParallelDriver(_PettingZooDriver):
    """All agents act at once, and everything is a dict by agent."""

    # What the env's `step` last returned, in which `check` looks for gaps.
    result: Any

    def reset(self, seed: int) -> Moment:
        result = self._reset_env(seed)
        paired = isinstance(result, tuple | list) and len(result) == 2
        observations, infos = result if paired else (result, None)
        self._expect_dicts("reset", observations=observations, infos=infos or {})
        self._present = list(getattr(self.env, "agents", observations))
        return Moment(observations, infos or {}, self._present)

    def step(self, actions: dict[Agent, Any], last: bool) -> Moment:
        result = self.result = unpack(self.env.step(actions), self.env, 5, 4)
        observations, rewards, terminations = result[:3]
        truncations, infos = result[3] if len(result) == 5 else {}, result[-1] or {}
        try:
            moment = settle(
                self._present,
                getattr(self.env, "agents", observations),
                observations,
                rewards,
                terminations,
                truncations,
                infos,
                last,
            )
        except (AttributeError, TypeError, ValueError):
            self._expect_dicts(
                "step",
                observations=observations,
                rewards=rewards,
                terminations=terminations,
                truncations=truncations,
            )
            raise
        if type(observations) is not dict or type(infos) is not dict:
            self._expect_dicts("step", observations=observations, infos=infos)
        self._present = list(moment.acting)
        return moment

    def _expect_dicts(self, method: str, **values: Any) -> None:
        for name, value in values.items():
            if not isinstance(value, Mapping):
                raise ValueError(
                    f"{type(self.env).__name__}.{method} must return its {name} as a dict by "
                    f"agent name. Received: {type(value).__name__}."
                ) from None


class TurnDriver(_PettingZooDriver):
    """Agents move one at a time. The turns of agents that have ended are taken here."""

    turn_based = True
    _over = False

    def reset(self, seed: int) -> Moment:
        # Left until now, so that the last state could be read with the agents still in place.
        if self._over:
            self._over = False
            self._pass_turns({}, {})
        self._reset_env(seed)
        self._present = self._living()
        self._pass_turns({}, {})
        acting = [self.env.agent_selection] if self._present else []
        observations = {agent: self.env.observe(agent) for agent in acting}
        return Moment(observations, self.env.infos, acting)

    def step(self, actions: dict[Agent, Any], last: bool) -> Moment:
        env = self.env
        (action,) = actions.values()
        env.step(action)
        rewards = {agent: env.rewards.get(agent, 0.0) for agent in self._present}
        infos = dict(env.infos)
        # From each agent that ended to whether it was truncated.
        ended: dict[Agent, bool] = {}
        observations: dict[Agent, Any] = {}
        self._note_endings(ended, observations)
        if not last and self._living():
            self._pass_turns(ended, observations)
        present = self._living()
        if last:
            for agent in self._present:
                if agent not in ended:
                    ended[agent] = True
                    observations[agent] = copy.deepcopy(env.observe(agent))
        self._present, self._over = present, not present
        acting = [env.agent_selection] if present and not last else []
        for agent in acting:
            observations[agent], infos[agent] = env.observe(agent), env.infos.get(agent)
        terminated = [agent for agent, cut in ended.items() if not cut]
        truncated = [agent for agent, cut in ended.items() if cut]
        return Moment(observations, infos, acting, rewards, terminated, truncated, not acting)

    def _living(self) -> list[Agent]:
        terminations, truncations = self.env.terminations, self.env.truncations
        return [a for a in self.env.agents if not (terminations.get(a) or truncations.get(a))]

    def _note_endings(self, ended: dict[Agent, bool], observations: dict[Agent, Any]) -> None:
        env, living = self.env, self._living()
        for agent in self._present:
            if agent not in living and agent not in ended:
                ended[agent] = bool(env.truncations.get(agent) and not env.terminations.get(agent))
                if ended[agent]:
                    # A copy, since the next `observe` may fill the same array.
                    observations[agent] = copy.deepcopy(env.observe(agent))

    def _pass_turns(self, ended: dict[Agent, bool], observations: dict[Agent, Any]) -> None:
        env, passed = self.env, []
        while env.agents and (agent := env.agent_selection) not in (living := self._living()):
            if agent in passed or agent not in env.agents:
                if not living:
                    return
                raise ValueError(
                    f"{type(env).__name__} gives the turn to {agent!r}, who has ended, again and "
                    "again. Its `step` must call `_was_dead_step` for an agent that has ended."
                )
            passed.append(agent)
            env.step(None)
            self._note_endings(ended, observations)
