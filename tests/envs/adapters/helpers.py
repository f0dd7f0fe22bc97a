"""Small envs that follow a script, with no base class."""

import gymnasium
import numpy as np
from gymnasium import spaces


def box(*shape):
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def step(envs, number=0):
    shape = (envs.num_envs, len(envs.spec.agents), envs.spec.action_width)
    return envs.step(np.broadcast_to(np.float32(number), shape))


class Lives:
    """A parallel env whose script has a letter for each agent and moment.

    `o` is present, `.` absent, `x` terminated, `t` truncated and `b` both. Agent number i observes
    `[step, i]` and earns `10 * step + i`.
    """

    def __init__(self, **script):
        self.script = script or {"a": "ooot", "b": "ooot"}
        self.possible_agents = list(self.script)
        self.sent, self.closed = [], 0

    def observation_space(self, agent):
        return box(2)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observation(self, agent):
        return np.array([self.time, self.possible_agents.index(agent)], np.float32)

    def reward(self, agent):
        return 10 * self.time + self.possible_agents.index(agent)

    def info(self, agent):
        return {}

    def reset(self, seed=None, options=None):
        self.time = 0
        observations, *_, infos = self.results()
        return observations, infos

    def step(self, actions):
        self.sent.append(dict(actions))
        self.time += 1
        return self.results()

    def results(self):
        now = {agent: line[self.time : self.time + 1] for agent, line in self.script.items()}
        now = {agent: letter for agent, letter in now.items() if letter not in "."}
        self.agents = [agent for agent, letter in now.items() if letter == "o"]
        return (
            {agent: self.observation(agent) for agent in now},
            {agent: self.reward(agent) for agent in now},
            {agent: letter in "xb" for agent, letter in now.items()},
            {agent: letter in "tb" for agent, letter in now.items()},
            {agent: self.info(agent) for agent in now},
        )

    def close(self):
        self.closed += 1


def variant(base=Lives, **members):
    """A subclass with other methods or attributes."""
    return type(base.__name__, (base,), members)


class Counter(gymnasium.Env):
    """Observes 0, 1, ... up to `length`, in one array that it reuses."""

    observation_space = box(1)
    action_space = spaces.Discrete(2)

    def __init__(self, length=2, terminated=False, truncated=True):
        self.length, self.flags = length, (terminated, truncated)
        self.count, self.steps = np.zeros(1, np.float32), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        self.steps += 1
        over = bool(self.count[0] >= self.length)
        info = {"count": int(self.count[0])}
        return self.count, 1.0, over and self.flags[0], over and self.flags[1], info
