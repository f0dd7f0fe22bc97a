import numpy as np
import pytest

from keras_marl import backend, envs
from keras_marl.envs import drawing
from keras_marl.envs.drawing.canvas import SIZE

TITLE = 22  # pixels above the scene


def first_state(env):
    state = backend.to_numpy(env.reset(1, backend.Random(backend.make_key(1))))
    return {name: np.array(values)[0] for name, values in state.items()}


def picture(env, state, **lines):
    positions = state["positions"]
    extent = drawing.extent_of(env, np.zeros(2))
    alive = np.ones(len(positions), bool)
    return np.array(drawing.draw(env, state, positions, alive, extent, "title", **lines), int)


@pytest.mark.parametrize("name", envs.names())
def test_every_env_shows_its_agents_where_they_are(name):
    env = envs.make(name)
    state = first_state(env)
    left, right, bottom, top = drawing.extent_of(env, np.zeros(2))
    state["positions"][:] = (left + 9 * (right - left), bottom + 9 * (top - bottom))
    without = picture(env, state)
    x = 57 if "flappy" in name else left + 0.3 * (right - left)
    state["positions"][-1] = (x, bottom + 0.7 * (top - bottom))
    changed = np.abs(picture(env, state) - without).sum(axis=-1)[TITLE:] > 100

    scale = SIZE / max(right - left, abs(top - bottom))
    margin = (SIZE - scale * (right - left)) / 2
    expected = (0.3 * abs(top - bottom) * scale, margin + (x - left) * scale)
    assert np.hypot(*(np.argwhere(changed) - expected).T).min() < (25 if "hidden" in name else 8)


def test_messages_join_sender_and_receiver_and_attention_has_the_width_of_its_weight():
    env = envs.make("coverage")
    state = first_state(env) | {"positions": np.array([[-1.0, 0], [1, 0], [0, 1]])}
    state["landmarks"][:] = -1
    plain, nobody = picture(env, state), np.zeros((3, 3))

    def width(column, **lines):
        changed = np.abs(picture(env, state, **lines) - plain).sum(axis=-1) > 60
        return changed[TITLE : TITLE + SIZE, column].sum()

    between = nobody + [[0, 0.9, 0], [0.2, 0, 0], [0, 0, 0]]  # noqa: RUF005 (arrays add)
    assert width(100, messages=nobody) == 0 < width(100, messages=between > 0.5)
    assert width(100, attention=between) > 2 * width(300, attention=between) > 0
