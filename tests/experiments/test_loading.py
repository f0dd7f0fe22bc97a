import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import softmax

from keras_marl import MultiAgentTrainer, Policy, experiments, load_policy
from keras_marl.algorithms import MADDPG, PPO
from keras_marl.models import GRUActor, MLPActor, MLPCritic
from tests.saving.export_helpers import (
    Shuffle,
    assert_same_actions,
    perturbed_trainer,
    record,
    replay,
)
from tests.saving.keras2_helpers import forward, make_layers, write, write_team

INPUT = np.linspace(-1, 1, 4, dtype="float32")
REAL = Path(__file__).parents[3] / "shared" / "legacy_h5"
needs_real_files = pytest.mark.skipif(not REAL.is_dir(), reason="no files from Keras 2 itself")


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_named_files_give_their_output_vectors(tmp_path):
    wide, narrow = make_layers((4, 6, 3)), make_layers((2, 5))
    files = {"b": write(tmp_path / "wide", wide), "a": str(write(tmp_path / "narrow.txt", narrow))}
    policy = load_policy(files, output_activation="softmax")
    actions = policy({"a": INPUT[:2], "b": INPUT}, {"a": {"neighbors": ["b"]}})
    assert isinstance(policy, Policy)
    close(actions["a"], softmax(forward(narrow, INPUT[:2])))
    close(actions["b"], softmax(forward(wide, INPUT)))
    with pytest.raises(ValueError, match="observation of 'a' does not fit"):
        policy({"a": INPUT})


def test_the_activations_are_the_callers(tmp_path):
    layers = make_layers((4, 6, 3))
    policy = load_policy(
        write(tmp_path / "x", layers), activation="tanh", output_activation=lambda x: 2 * x
    )
    close(policy(INPUT), 2 * forward(layers[3:], np.tanh(forward(layers[:2], INPUT))))


def test_a_default_that_a_full_model_contradicts_is_pointed_out(tmp_path):
    layers = [*make_layers((4, 6, 3)), ("activation", {}, {"activation": "softmax"})]
    path = write(tmp_path / "x", layers, full_model=True)
    with pytest.warns(UserWarning, match="softmax, but `output_activation` is None"):
        close(load_policy(path)(INPUT), forward(layers, INPUT))


def test_a_folder_goes_by_number_and_remembers_who_is_who(tmp_path):
    team = [make_layers((4, 3), seed) for seed in range(2)]
    write(tmp_path / "2vs1_actor_9_weights.h5", team[0])
    write(tmp_path / "2vs1_actor_10", team[1])
    (tmp_path / "LICENSE.txt").write_text("not an actor")
    policy, expected = load_policy(tmp_path), [forward(layers, INPUT) for layers in team]
    with pytest.raises(ValueError, match="2 numbered actors"):
        policy({"y": INPUT})
    close(policy([INPUT, INPUT]), expected)
    close(list(policy({"z": INPUT, "y": INPUT}).values()), expected)
    close(policy({"y": INPUT})["y"], expected[1])
    write(tmp_path / "critic_9.h5", team[0])
    with pytest.raises(ValueError, match="not clear whose actor"):
        load_policy(tmp_path)


@pytest.mark.parametrize("action", [spaces.Box(0, 0.5, (3,)), spaces.Discrete(3)])
def test_a_fixed_team_acts_within_the_envs_space(action, tmp_path):
    team = write_team(tmp_path, [(4, 6, 3)] * 3)
    env = Shuffle(action=action, infos=[] if action.shape else ["action_mask"])
    first = perturbed_trainer({"a": "random", "[bc]": load_policy(tmp_path)}, env)
    # Handed on once more, they are still the files' actors.
    second = perturbed_trainer({"a": "random", "[bc]": first.policy()}, env)
    (episode,), chosen = record(second.policy(), env, episodes=1)
    for (observations, infos), actions in zip(episode[:6], chosen):
        for agent, layers in zip("bc", team[1:]):
            outputs = forward(layers, observations[agent])
            if action.shape:
                close(actions[agent], np.clip(outputs, 0, 0.5))
            else:
                assert actions[agent] == np.where(infos[agent]["action_mask"], outputs, -9).argmax()


def test_a_fixed_team_of_other_agents_or_sizes_is_refused(tmp_path):
    write_team(tmp_path, [(4, 5), (7, 5)])
    with pytest.raises(ValueError, match=r"'b' turns 7 numbers into 5, but this agent observes 4"):
        MultiAgentTrainer(load_policy(tmp_path)).build(Shuffle(agents="ab"))
    with pytest.raises(ValueError, match=r"\['a', 'b', 'c'\] need Keras 2 actors"):
        MultiAgentTrainer(load_policy(tmp_path)).build(Shuffle())


@pytest.mark.slow
def test_a_central_critic_trains_against_a_fixed_team(tmp_path):
    write_team(tmp_path, [(12, 6, 5)] * 2)
    small = {"actor": MLPActor(4), "critic": MLPCritic(4), "batch_size": 8, "warmup_steps": 20}
    predators = load_policy(tmp_path, output_activation="softmax")
    trainer = MultiAgentTrainer({"adversary_*": predators, "agent_*": MADDPG(**small)}, seed=0)
    logs = trainer.fit("walled_tag", episodes=2, num_envs=2, verbose=0).history
    assert logs["updates"][-1] > 0 and np.isfinite(logs["loss"][-1])


def test_a_keras_file_under_any_name(tmp_path):
    env = Shuffle(agents="ab")
    trainer = perturbed_trainer(PPO(actor=GRUActor(8), critic=MLPCritic(2)), env)
    episodes, expected = record(trainer.policy(), env)
    trainer.save(tmp_path / "model.keras")
    path = (tmp_path / "model.keras").rename(tmp_path / "model.h5")
    assert_same_actions(replay(load_policy(path), episodes), expected)
    with pytest.raises(ValueError, match="records its own activations"):
        load_policy(path, output_activation="tanh")
    with pytest.raises(ValueError, match="takes Keras 2 files"):
        load_policy({"a": path})
    trainer.save_weights(tmp_path / "x.weights.h5")
    with pytest.raises(ValueError, match=r"trainer\.load_weights"):
        load_policy(tmp_path / "x.weights.h5")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="truncated"):
        load_policy(path)


@pytest.mark.slow
def test_a_run_folder(tmp_path):
    settings = {"env": "spread", "algorithm": "dqn", "episodes": 2, "num_envs": 1}
    run = experiments.train(settings, tmp_path / "run", verbose=0)
    observations = dict.fromkeys(["agent_0", "agent_1", "agent_2"], np.linspace(-1, 1, 18))
    np.testing.assert_equal(load_policy(run)(observations), run.trainer().policy()(observations))


def test_what_is_no_policy_is_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file"):
        load_policy(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="no HDF5 files"):
        load_policy(tmp_path)
    for source in (None, {}, {"a": 3}):
        with pytest.raises(TypeError, match="a file, a folder or"):
            load_policy(source)
    with pytest.raises(ValueError, match="`output_activation` must be a Keras activation"):
        load_policy(tmp_path, output_activation="softmx")


@needs_real_files
@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("2vs1_simple_actor_0_weights.h5", 12, [-38.6387, 4.5301, -22.0904, 3.2895, -13.7548]),
        ("2vs1_simple_actor_1_weights.h5", 12, [-27.3282, 6.2422, 3.0472, 12.9532, 7.9635]),
        ("2vs1_simple_actor_2_weights.h5", 10, [-32.4444, -2.2112, 1.9958, -6.8807, 14.4959]),
        ("good_weights_actor0_weights.h5", 12, [-19.6158, -6.8366, -3.9421, 6.9456, -17.9030]),
        ("fullmodel_bn_actor0.h5", 14, [-39.9979, 25.3772, 4.2735, -360.4817, 408.5618]),
        ("bn32_actor_simple_0.h5", 12, [-71.1774, 158.7333, -404.4950, 80.4079, 215.8229]),
    ],
)
def test_files_from_keras_2_give_their_known_outputs(name, size, expected):
    policy = load_policy(REAL / name, output_activation="linear")
    np.testing.assert_allclose(policy(0.1 * np.linspace(-1, 1, size)), expected, atol=1e-3)


@needs_real_files
@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "touches", "tolerance"),
    [("adversary_*", 70.5, 8), ("agent_*", 0.2, 0.5), ("*", 8.2, 3)],
)
def test_a_team_from_keras_2_plays_as_it_did(saved, touches, tolerance, tmp_path):
    for path in REAL.glob("2vs1_*"):
        shutil.copy(path, tmp_path)
    random = np.random.default_rng(0)

    def one_hot(observations):
        return {agent: np.eye(5)[random.integers(5)] for agent in observations}

    teams = {} if saved == "*" else {"adversary_*": one_hot, "agent_*": one_hot}
    teams[saved] = load_policy(tmp_path, output_activation="softmax")
    logs = MultiAgentTrainer(teams, seed=0).evaluate("walled_tag", episodes=64, verbose=0)
    assert logs["touches"] == pytest.approx(touches, abs=tolerance)
