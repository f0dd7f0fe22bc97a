import numpy as np
import pytest

from keras_marl import envs
from tests.envs.builtin.helpers import ask, assert_close, start, step


def rest(env, state):
    return step(env, state, np.zeros(state["positions"].shape[:2], int))


def test_classic_physics_moves_by_the_new_velocity():
    env = envs.make("coverage", N=1)
    state = start(env, 5, positions=0, velocities=[0.4, 0], landmarks=[1, 2])
    state = step(env, state, [[0], [1], [2], [3], [4]]).state
    velocities = np.array([[0.3, 0], [0.8, 0], [-0.2, 0], [0.3, 0.5], [0.3, -0.5]])
    assert_close(state["velocities"][:, 0], velocities)
    assert_close(state["positions"][:, 0], 0.1 * velocities)
    assert_close(ask(env.observe, state)[3, 0], [0.3, 0.5, 0.03, 0.05, 0.97, 1.95])


@pytest.mark.parametrize(("name", "speed"), [("coverage", 0.6), ("formation", 0.6), ("line", 0.2)])
def test_overlapping_agents_repel(name, speed):
    env = envs.make(name, N=2)
    state = rest(env, start(env, positions=[[0, 0], [0.04, 0]])).state
    assert_close(state["velocities"], [[[-speed, 0], [speed, 0]]])


def test_coverage_matches_agents_instead_of_taking_the_nearest():
    env = envs.make("coverage", N=2)
    result = rest(env, start(env, positions=[[0.6, 0], [4, 0]], landmarks=[[1, 0], [0, 0]]))
    assert_close(result.rewards, [[-1.8, -1.8]])  # 0.6 and 3, which is not clipped
    assert_close(result.metrics["final_distance"], [1.8])


def test_formation_starts_from_the_smallest_bearing():
    env = envs.make("formation", N=4)
    positions = [[0.1, -0.5], [0.1, 0.7], [-0.5, 0], [-4, 0]]
    state = start(env, positions=positions, landmarks=[[0.1, 0]])
    assert_close(ask(env.targets, state), [[[0.1, 0.5], [-0.4, 0], [0.1, -0.5], [0.6, 0]]])


def test_line_includes_its_ends_and_clips_distances():
    env = envs.make("line")
    state = start(env, positions=[[0.5, 0.1], [0, 0], [1, 5]], landmarks=[[0, 0], [1, 0]])
    assert_close(ask(env.targets, state), [[[0, 0], [0.5, 0], [1, 0]]])
    result = rest(env, state)
    assert_close(result.rewards, [[-0.7] * 3])
    assert_close(result.metrics["final_distance"], [1.7])


@pytest.mark.parametrize(
    ("name", "limit"), [("coverage", 0.1), ("formation", 0.05), ("line", 0.05)]
)
def test_success_needs_every_agent_within_the_threshold(name, limit):
    env = envs.make(name, N=2)
    state = start(env, 2, positions=[[0.5, 0], [-0.5, 0]])
    state["landmarks"][:] = 0 if name == "formation" else state["positions"]
    state["positions"][:, 1, 0] -= [0.95 * limit, 1.05 * limit]
    result = rest(env, state)
    assert result.terminated.tolist() == [True, False]
    assert result.metrics["success"].tolist() == [1, 0]


@pytest.mark.parametrize(("name", "bound"), [("coverage", 1), ("formation", 0.5), ("line", 0.25)])
def test_starts(name, bound):
    state = start(envs.make(name), 2000)
    first = state["landmarks"][:, 0]
    assert_close([first.min(), first.max()], [-bound, bound], 0.01)
    assert_close([state["positions"].min(), state["positions"].max()], [-1, 1], 0.01)
    if name == "line":
        way = state["landmarks"][:, 1] - first
        assert_close(np.linalg.norm(way, axis=1), 1.25)
        assert np.abs(state["landmarks"]).max() <= 1
        assert_close(np.bincount((way > 0) @ [1, 2]) / 2000, 0.25, 0.04)
