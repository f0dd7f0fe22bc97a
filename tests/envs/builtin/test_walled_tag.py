import numpy as np

from keras_marl import envs
from keras_marl.envs.builtin.tag import WALLS
from tests.envs.builtin.helpers import ask, assert_close, start, step

ENV = envs.make("walled_tag")
APART = [[0.5, 0.5], [-0.5, 0.5], [0.5, -0.5]]
IDLE = np.zeros((1, 3, 5))


def test_pushes_and_observations():
    actions = [[[0, 1, 0, 0, 0], [1, 0, 0.5, 0, 0], [0, 0, 0, 0.25, 1.0]]]
    state = step(ENV, start(ENV, positions=APART), actions).state
    predator = [0.3, 0, 0.53, 0.5, -0.53, -0.5, -1.045, 0, -0.03, -1.03, 0, -0.3]
    prey = [0, -0.3, 0.5, -0.53, -0.5, 0.53, 0.03, 1.03, -1.015, 1.03, 0, 0]
    assert_close(ask(ENV.observe, state)[0, [0, 2]], [predator, prey])
    assert [ENV.observation_space(a).shape[0] for a in ENV.possible_agents] == [12, 12, 10]


def test_speed_is_capped_before_the_move():
    state = step(ENV, start(ENV, positions=APART, velocities=[3, 4]), IDLE).state
    assert_close(state["positions"][0] - APART, [[0.06, 0.08], [0.06, 0.08], [0.078, 0.104]])


def test_the_obstacle_and_the_walls_repel():
    assert len(WALLS) == 80
    state = step(ENV, start(ENV, positions=[[0, 0.25], [-0.5, 0.5], [0.82, 0.05]]), IDLE).state
    # The prey overlaps the disc at (1, 0.05) by 0.02; its two neighbours are 0.2059 away.
    neighbors = 2 * 0.01 * np.log1p(np.exp(-5.913)) * 0.18 / 0.2059
    assert_close(state["velocities"][0], [[0, 0.25], [0, 0], [-0.2 - neighbors, 0]])


def test_rewards():
    assert_close(step(ENV, start(ENV, positions=APART), IDLE).rewards, [[-0.24142, -0.24142, 0]])

    # The predators' pushes on the prey cancel, and each of them recoils by 0.025.
    result = step(
        ENV,
        start(
            ENV,
            positions=[[0.4, 0.5], [0.6, 0.5], [0.5, 0.5]],
            velocities=[[0.2, 0], [-0.2, 0], [0, 0]],
        ),
        IDLE,
    )
    assert_close(result.rewards, [[20 - 0.022, 20 - 0.022, -20]])
    assert result.metrics["touches"].tolist() == [2]

    outside = step(ENV, start(ENV, positions=[*APART[:2], [1.5, -0.95]]), IDLE)
    assert_close(outside.rewards[0, 2], -np.e - 0.5)
