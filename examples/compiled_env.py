"""An env of one's own that runs inside the compiled program: two agents lift a beam level."""

from typing import Any

from gymnasium import spaces
from keras import ops

from keras_marl import MultiAgentTrainer, envs


class Beam(envs.CompiledEnv):
    possible_agents = ("left", "right")
    max_episode_length = 30
    metrics = {"success": "last"}

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Box(0.0, 1.0, (2,))  # the height of its own end, then of the other

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Box(-1.0, 1.0, (1,))

    def reset(self, num_envs: int, random: Any) -> dict[str, Any]:
        return {"heights": random.uniform((num_envs, 2), 0.0, 0.5)}

    def observe(self, state: dict[str, Any]) -> Any:
        heights = state["heights"]
        return ops.stack([heights, ops.flip(heights, axis=1)], axis=-1)  # [env, agent, 2]

    def step(self, state: dict[str, Any], actions: Any, random: Any) -> envs.Transition:
        heights = ops.clip(state["heights"] + 0.1 * actions[..., 0], 0.0, 1.0)
        tilt = ops.abs(heights[:, :1] - heights[:, 1:])
        lifted = ops.min(heights, axis=1) > 0.9
        rewards = heights - 1 - 3 * tilt  # [env, agent]
        return envs.Transition({"heights": heights}, rewards, lifted, {"success": lifted})


envs.check(Beam())
trainer = MultiAgentTrainer("maddpg", seed=0)
trainer.fit(Beam(), steps=30_000)
trainer.evaluate(Beam())
