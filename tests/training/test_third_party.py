"""Other people's envs, through `fit`."""

import functools

import gymnasium
import pettingzoo
import pytest
from mpe2.all_modules import mpe_environments

from keras_marl import MultiAgentTrainer, envs
from keras_marl.algorithms import A2C, DDPG, DQN, MADDPG, MAPPO, PPO, QMIX, VDN
from keras_marl.callbacks import Callback
from keras_marl.models import GRUActor, MLPActor
from tests.helpers import fit_and_check

SMALL = {"actor": MLPActor(8), "share_parameters": True, "rollout_length": 16}
REPLAY = SMALL | {"warmup_steps": 0, "update_every": 16, "batch_size": 16, "replay_capacity": 512}
ROTATION = [
    (VDN(**REPLAY), False),
    (MAPPO(**SMALL), True),
    (MADDPG(**REPLAY), True),
    (QMIX(**REPLAY), False),
    (A2C(**SMALL), False),
    (DDPG(**REPLAY), False),
]


def test_self_play_on_tic_tac_toe_makes_only_legal_moves():
    # The env ends a game at an illegal move, and no legal game is shorter than five.
    trainer, lengths = MultiAgentTrainer(PPO(**SMALL), seed=0), []
    listener = Callback()
    listener.on_episode_end = lambda _, logs: lengths.append(logs["episode_length"])
    logs = fit_and_check(trainer, "classic/tictactoe_v3", episodes=30, callbacks=[listener])
    assert min(lengths) >= 5 and logs["return"] == 0
    match = MultiAgentTrainer({"player_1": "random", "player_2": trainer.policy()}, seed=0)
    assert match.evaluate("classic/tictactoe_v3", 10, verbose=0)["return"] == 0


@pytest.mark.slow
def test_mpe2_has_twelve_scenarios():
    assert len(mpe_environments) == 12


@pytest.mark.slow
@pytest.mark.parametrize(("index", "name"), list(enumerate(sorted(mpe_environments))))
def test_mpe2(index, name):
    algorithm, continuous = ROTATION[index % len(ROTATION)]
    options = {"max_cycles": 8, "continuous_actions": continuous}
    env = functools.partial(pettingzoo.make, "parallel", name, **options)
    logs = fit_and_check(MultiAgentTrainer(algorithm, seed=0), env, steps=64, num_envs=2)
    assert logs["episodes"] >= 8


@pytest.mark.slow
def test_a_trainer_moves_between_a_built_in_env_and_its_mpe2_twin():
    trainer = MultiAgentTrainer(MADDPG(**REPLAY), seed=0)
    twin = pettingzoo.make("parallel", "mpe/simple_spread_v4")
    fit_and_check(trainer, envs.make("spread"), steps=64, num_envs=2)
    assert fit_and_check(trainer, twin, episodes=2)["episode_length"] == 25
    assert trainer.evaluate(twin, 2, verbose=0)["return"] < 0
    twin.step(trainer.policy()(*twin.reset()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("sisl/pursuit_v6", QMIX(**REPLAY)),
        ("butterfly/knights_archers_zombies_v11", MAPPO(**SMALL)),
        ("lbforaging:Foraging-8x8-2p-2f-coop-v3", VDN(**REPLAY)),
        ("popgym:popgym-RepeatPreviousEasy-v0", PPO(**SMALL | {"actor": GRUActor(8)})),
        ("CartPole-v1", DQN(**REPLAY)),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_other_envs(name, algorithm):
    trainer = MultiAgentTrainer(algorithm, seed=0)
    logs = fit_and_check(trainer, name, steps=64, num_envs=2, max_episode_length=12)
    assert logs["episodes"] >= 4


@pytest.mark.slow
def test_a_gymnasium_vector_env_with_box_actions():
    trainer = MultiAgentTrainer(DDPG(**REPLAY), seed=0)
    env = gymnasium.make_vec("Pendulum-v1", 2, max_episode_steps=10)
    assert fit_and_check(trainer, env, episodes=6)["episode_length"] == 10
