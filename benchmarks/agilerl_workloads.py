"""Times the same workloads in AgileRL's own training loops, in an environment that has it.

python benchmarks/agilerl_workloads.py WORKLOAD SECONDS
"""

import contextlib
import functools
import os
import sys
from typing import Any
from unittest import mock

os.environ |= {"WANDB_MODE": "disabled", "TQDM_DISABLE": "1", "SDL_VIDEODRIVER": "dummy"}

import torch
from agilerl import algorithms, networks
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.modules import EvolvableModule
from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
from agilerl.training.train_multi_agent_on_policy import train_multi_agent_on_policy
from agilerl.vector import AsyncPettingZooVecEnv
from gymnasium import spaces
from mpe2.simple_spread import simple_spread
from mpe2.simple_spread.simple_spread import Scenario
from stopwatch import Finished, Stopwatch

ENDLESS = {"max_steps": 10**9, "evo_steps": 10**9, "verbose": False}


class Flatten(EvolvableModule):
    """Stands in for the encoder that AgileRL would put before the two hidden layers."""

    def __init__(
        self,
        observation_space: Any,
        num_outputs: int,
        device: str = "cpu",
        name: str = "encoder",
        output_activation: Any = None,
    ) -> None:
        super().__init__(device)
        self.observation_space = observation_space
        self.num_outputs, self.name, self.output_activation = num_outputs, name, output_activation

    def forward(self, inputs: Any) -> torch.Tensor:
        parts = [inputs] if torch.is_tensor(inputs) else [part for _, part in inputs.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def two_layers(network: type, observations: spaces.Space, *actions: spaces.Space) -> Any:
    return network(
        observations,
        *actions,
        encoder_cls=Flatten,
        encoder_config={},
        latent_dim=spaces.flatdim(observations),
        head_config={"hidden_size": [64, 64], "layer_norm": False},
    )


class Strangers(Scenario):
    """Agents with unlike names, since AgileRL makes `agent_0` and `agent_1` share networks."""

    def make_world(self, *arguments: Any, **options: Any) -> Any:
        world = super().make_world(*arguments, **options)
        for agent, name in zip(world.agents, ("first", "second", "third")):
            agent.name = name
        return world


def spread(for_maddpg: bool) -> Any:
    with mock.patch.object(simple_spread, "Scenario", Strangers if for_maddpg else Scenario):
        return simple_spread.parallel_env(continuous_actions=for_maddpg)


def timed(algorithm: type, stopwatch: Stopwatch, steps_per_update: int) -> type:
    class Timed(algorithm):
        updates = 0

        def learn(self, experience: Any) -> Any:
            losses = super().learn(experience)
            self.updates += 1
            if stopwatch.mark(self.updates * steps_per_update):
                raise Finished
            return losses

    return Timed


def main(workload: str, seconds: float) -> None:
    torch.set_num_threads(1)  # its fastest setting, since the envs need the other cores
    stopwatch, replays = Stopwatch(seconds), workload.startswith("maddpg")
    num_envs, sample = 1 if "+one" in workload else 50 if replays else 16, spread(replays)
    agents = sample.possible_agents
    seen, done = sample.observation_space(agents[0]), sample.action_space(agents[0])
    arguments = ([seen] * 3, [done] * 3, agents)
    env = sample
    if num_envs > 1:
        env = AsyncPettingZooVecEnv([functools.partial(spread, replays)] * num_envs)
    with contextlib.closing(env), contextlib.suppress(Finished):
        if replays:
            joint = spaces.Dict(dict.fromkeys(agents, seen)), spaces.Box(0, 1, (15,))
            learner = timed(algorithms.MADDPG, stopwatch, 100)(
                *arguments,
                batch_size=1024,
                learn_step=100,
                O_U_noise=False,
                vect_noise_dim=num_envs,
                actor_networks=[
                    two_layers(networks.DeterministicActor, seen, done) for _ in agents
                ],
                critic_networks=[two_layers(networks.ContinuousQNetwork, *joint) for _ in agents],
            )
            replay = ReplayBuffer(10**6)
            train_multi_agent_off_policy(env, "spread", "MADDPG", [learner], replay, **ENDLESS)
        else:
            learner = timed(algorithms.IPPO, stopwatch, 2048)(
                *arguments,
                learn_step=2048,
                batch_size=2048 * 3 // 4,  # it counts each agent's steps
                update_epochs=4,
                actor_networks=[two_layers(networks.StochasticActor, seen, done)],
                critic_networks=[two_layers(networks.ValueNetwork, seen)],
            )
            train_multi_agent_on_policy(env, "spread", "IPPO", [learner], **ENDLESS)
    stopwatch.report()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
