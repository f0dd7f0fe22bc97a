import numpy as np
import pytest

from keras_marl import envs
from tests.envs.builtin.helpers import ask, assert_close, start, step

FLAP, NOTHING = 0, 1


def at_heights(env, heights, **values):
    state = start(env, len(heights), **values)
    state["positions"][:, 0, 1] = heights
    return state


def glide(env, state, seed=0):
    return step(env, state, np.full((len(state["velocity"]), 1), NOTHING), seed)


@pytest.mark.parametrize(("name", "kick"), [("flappy", -8), ("flappy_continuous", -7)])
def test_flapping(name, kick):
    env = envs.make(name)
    state, velocities = start(env), []
    for action in (NOTHING, FLAP, FLAP, FLAP, NOTHING, NOTHING):
        state = step(env, state, [[action]]).state
        velocities.append(state["velocity"][0])
    assert velocities == [1, kick, 0, kick, kick, kick + 1]
    assert state["positions"].tolist() == [[[57, 256 + sum(velocities)]]]
    assert glide(env, start(env, 2, velocity=[9.5, 10])).state["velocity"].tolist() == [10.5, 10]


def test_only_the_tunnel_clamps_the_bird():
    for name, expected in [("flappy", [-2, 385]), ("flappy_continuous", [0, 380.48])]:
        env = envs.make(name)
        state = glide(env, at_heights(env, [2, 380], velocity=[-5, 4])).state
        assert_close(state["positions"][:, 0, 1], expected, 1e-4)


def test_tunnel_rewards_come_before_the_move():
    env = envs.make("flappy_continuous")
    centers = 47 + 52 * np.arange(7)  # the first is behind, and the second is the current one
    tops = [22, 100, 22, 22, 22, 22, 22]
    state = at_heights(env, [112, 113, 177, 178, 0, 380.48], centers=centers, tops=tops, velocity=9)
    result = glide(env, state)
    assert_close(result.rewards[:, 0], [-0.4, 0.1, 0.1, -0.4, -0.9, -0.9])
    assert result.metrics["collisions"].tolist() == [1, 0, 0, 1, 1, 1]
    assert result.terminated is None
    assert_close(
        ask(env.observe, state)[0, 0] * 512, [112, 9 / 7 * 512, 100, 190, 94, 22, 112], 1e-3
    )
    assert_close(glide(env, start(env)).rewards, [[0.1]])  # the tunnel has not begun


@pytest.mark.parametrize(
    ("name", "edge", "back", "tops"),
    [("flappy", -52, 397.6, (25, 192)), ("flappy_continuous", -48, 312, (22, 197))],
)
def test_a_gap_that_leaves_returns_with_a_new_top(name, edge, back, tops):
    env = envs.make(name)
    state = start(env, 3000)
    assert (state["tops"].min(), state["tops"].max()) == tops
    state["centers"][:, 0] = edge + 4
    stays = glide(env, state).state
    assert (stays["centers"] == state["centers"] - 4).all()
    assert (stays["tops"] == state["tops"]).all()
    after = glide(env, stays, seed=1).state
    assert_close(after["centers"][0], [*state["centers"][0, 1:] - 8, back], 1e-4)
    assert (after["tops"][:, :-1] == state["tops"][:, 1:]).all()
    assert (after["tops"][:, -1].min(), after["tops"][:, -1].max()) == tops


def test_pipes_score_and_kill():
    env = envs.make("flappy")
    cases = [  # the nearest centre, y, reward; its gap is from 100 to 200
        (84, 150, 0), (83, 150, 1), (80, 150, 1), (79, 150, 0),
        (104, 50, 0), (103, 50, -5), (32, 50, -5), (31, 50, 0),
        (60, 100, -5), (60, 101, 0), (60, 176, 0), (60, 177, -5),
        (200, 0, -5), (200, 1, 0), (200, 380, 0), (200, 380.48, -5),
    ]  # fmt: skip
    centers, heights, rewards = np.array(cases).T
    state = at_heights(env, heights, centers=centers[:, None] + [0, 144, 288], tops=100)
    result = glide(env, state)
    assert result.rewards[:, 0].tolist() == rewards.tolist()
    assert result.terminated.tolist() == (rewards < 0).tolist()
    assert result.metrics["pipes"].tolist() == (rewards > 0).tolist()


def test_flappy_sees_the_two_pipes_that_it_has_not_cleared():
    env = envs.make("flappy")
    assert start(env)["centers"].tolist() == [[340, 484, 628]]
    state = start(env, 2, centers=[[32, 176, 320], [31, 175, 319]], tops=[30, 40, 50])
    expected = [[256, 0, -25, 30, 130, 119, 40, 140], [256, 0, 118, 40, 140, 262, 50, 150]]
    assert_close(ask(env.observe, state)[:, 0] * 512, expected)


def test_gravity_that_jumps():
    env = envs.make("flappy_continuous", gravity="jumps")
    state = start(env, 500)
    assert set(state["held"]) == {120, 180, 240}
    assert_close([state["gravity"].min(), state["gravity"].max()], [0.5, 1.5], 0.02)
    after = step(env, start(env, 2, gravity=0.25, held=[2, 1]), [[NOTHING], [FLAP]]).state
    assert after["velocity"].tolist() == [0.25, -8.5]
    assert (after["gravity"][0], after["held"][0]) == (0.25, 1)
    assert after["gravity"][1] >= 0.5 and after["held"][1] >= 120


def test_gravity_and_useless_features_drift_slowly_and_apart():
    env = envs.make("flappy_continuous", gravity="drifts", useless_features=2)
    state = start(env, phases=[[np.pi / 2], [0], [-np.pi / 6]])
    assert_close(ask(env.observe, state)[0, 0, 7:], [1, 0])
    after = glide(env, state).state
    assert_close(after["velocity"], [0.5])
    assert 0 < ask(env.observe, after)[0, 0, 8] < 0.013


def test_observation_noise_is_drawn_anew_and_leaves_the_game_alone():
    clean, noisy = (envs.make("flappy_continuous", observation_noise=s) for s in (0, 0.3))
    first = start(noisy, 500)
    second = glide(noisy, first, seed=1).state
    errors = [ask(noisy.observe, s) - ask(clean.observe, s) for s in (first, second)]
    assert_close(
        [errors[0].std(), errors[1].std(), (errors[0] * errors[1]).mean()], [0.3, 0.3, 0], 0.02
    )
    assert (second["positions"] == [57, 257]).all()
