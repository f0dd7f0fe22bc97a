import pytest

from keras_marl.experiments import original
from keras_marl.experiments.sources import make_env
from keras_marl.saving import tables


def translate(**flags):
    return original.translate(flags, {})


def test_numbers_and_networks_mean_what_they_did():
    flags = {"num_episodes": 9, "max_episode_len": 50, "lr": 0.01, "gamma": 0.9, "batch_size": 8}
    settings = translate(scenario="simple_tag", num_units=16, actor_lstm=True, **flags)
    assert settings == {
        "env": "tag",
        "episodes": 9,
        "max_episode_length": 50,
        "algorithm": {
            "learning_rate": 0.01,
            "gamma": 0.9,
            "batch_size": 8,
            "actor": {"kind": "lstm", "units": [16]},
            "critic": {"kind": "mlp", "units": [16, 16]},
        },
    }
    assert make_env(settings).max_episode_length == 50


@pytest.mark.parametrize(
    ("count", "teams"),
    [
        ({"num_adversaries": 3}, {"adversary_*": "ddpg", "agent_*": "matd3"}),
        ({}, {"adversary_*": "ddpg", "agent_*": "matd3"}),
        (
            {"num_adversaries": 2},
            {
                "adversary_0": "ddpg",
                "adversary_1": "ddpg",
                "adversary_2": "matd3",
                "agent_0": "matd3",
            },
        ),
    ],
)
def test_the_first_agents_take_the_adversaries_policy(count, teams):
    settings = translate(scenario="simple_tag", adv_policy="ddpg", good_policy="matd3", **count)
    assert {pattern: team["name"] for pattern, team in settings["teams"].items()} == teams


def test_a_scenario_without_a_twin_is_mpe2s():
    env = make_env(translate(scenario="simple_push", max_episode_len=40))()
    assert (env.possible_agents, env.unwrapped.max_cycles) == (["adversary_0", "agent_0"], 40)
    with pytest.raises(ValueError, match="mean 'simple_spread'"):
        translate(scenario="simple_spred")


def test_the_pickled_outputs_are_tables(walked, tmp_path, eager):
    totals, each = original.write_curves(walked, tmp_path, "a/b")
    assert (totals.name, each.name) == ("a%2Fb_rewards.csv", "a%2Fb_agrewards.csv")
    # The scripts summed over the agents.
    expected = 2 * walked.metrics()["return"].mean()
    assert tables.read_columns(totals) == {"episodes": [4], "reward": pytest.approx([expected])}
    assert sum(float(row["reward"]) for row in tables.read_table(each)) == pytest.approx(expected)

    steps = tables.read_columns(original.benchmark(walked, 26, tmp_path, "a"))
    assert steps["step"].tolist() == [1, 2, 3] * 9
    assert set(steps["reward/=1+1"]) == {1}
