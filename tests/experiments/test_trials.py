import pytest

from keras_marl.experiments.trials import plan, read_space


def planned(*texts, seeds=1, samples=None, **base):
    return plan(base, read_space(texts), seeds, samples)


def test_a_grid_has_every_combination_with_every_seed():
    trials = planned("algorithm=ppo,a2c", "actor.units=[8,8],[4]", seeds=2, seed=5, episodes=3)
    assert len({trial.name for trial in trials}) == 8
    assert trials[-1].name == "algorithm=a2c,actor.units=[4],seed=6"
    algorithm = {"name": "ppo", "actor": {"units": [8, 8]}}
    assert trials[0].settings == {"seed": 5, "episodes": 3, "algorithm": algorithm}


def test_more_samples_only_add_trials_and_stay_in_their_ranges():
    space = ("learning_rate=log:1e-5..1e-1", "gamma=0.999..0.9999", "batch_size=8..10")
    few, many = (planned(*space, samples=samples) for samples in (5, 200))
    assert many[:5] == few
    drawn = {name: [t.settings["algorithm"][name] for t in many] for name in few[0].varied}
    assert 70 < sum(rate < 1e-3 for rate in drawn["learning_rate"]) < 130
    assert min(drawn["gamma"]) >= 0.999 and max(drawn["gamma"]) <= 0.9999
    assert len(set(drawn["gamma"])) > 50 and set(drawn["batch_size"]) == {8, 9, 10}


def test_a_value_cannot_lead_out_of_the_folder():
    assert planned("env=../../mpe/x")[0].name == "env=..%2F..%2Fmpe%2Fx,seed=0"


@pytest.mark.parametrize(
    ("texts", "samples", "message"),
    [
        (["gamma"], None, "Expected NAME=A,B"),
        (["gama=0.9"], None, "Did you mean 'gamma'"),
        (["gamma=0.9", "gamma=0.8"], None, "varied twice"),
        (["seed=1,2"], None, "--seeds"),
        (["gamma=0.1..0.9"], None, "--samples"),
        (["gamma=0.9..0.1"], 2, "LOW below HIGH"),
        (["gamma=log:0..1"], 2, "above 0"),
        ([], 2, "--vary"),
    ],
)
def test_a_bad_space_is_refused(texts, samples, message):
    with pytest.raises(ValueError, match=message):
        planned(*texts, samples=samples)
