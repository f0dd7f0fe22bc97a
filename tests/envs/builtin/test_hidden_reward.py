from keras_marl import envs
from tests.envs.builtin.helpers import ask, assert_close, start, step

STAY = 4


def test_moves_wrap_round_and_those_on_the_target_earn_their_number():
    env = envs.make("hidden_reward", N=5)
    state = start(env, positions=[[4, 0], [0, 0], [0, 4], [0, 0], [0, 0]], landmarks=[[0, 0]])
    result = step(env, state, [[0, 1, 2, 3, STAY]])
    assert result.state["positions"].tolist() == [[[0, 0], [4, 0], [0, 0], [0, 4], [0, 0]]]
    assert result.rewards.tolist() == [[3, 0, 3, 0, 3]]
    assert_close(ask(env.observe, result.state)[0, :2], [[1, 0, 0], [0, 0.8, 0]])


def test_ends_after_sixteen_steps_or_eight_after_the_first_find():
    env = envs.make("hidden_reward", N=1)
    finds = [(), (1,), (3, 7), (16,)]  # the steps that end on the target
    state, ends = start(env, len(finds), landmarks=[[0, 0]]), {}
    for time in range(1, 25):
        state["positions"][:, 0, 0] = [time not in found for found in finds]
        state["positions"][:, 0, 1] = 0
        state, _, terminated, metrics = step(env, state, [[STAY]] * len(finds))
        for index in terminated.nonzero()[0]:
            ends.setdefault(index, (time, metrics["success"][index]))
    assert ends == {0: (16, 0), 1: (9, 1), 2: (11, 1), 3: (24, 1)}
    assert env.max_episode_length == 24


def test_only_the_central_state_shows_the_target():
    env = envs.make("hidden_reward", N=1)
    state = start(env, positions=[[1, 2]], landmarks=[[3, 4]])
    assert_close(ask(env.central_state, state), [[0, 0.2, 0.4, 0.6, 0.8, 0, 1]])
    assert set(start(env, 100)["landmarks"].ravel()) == {0, 1, 2, 3, 4}
