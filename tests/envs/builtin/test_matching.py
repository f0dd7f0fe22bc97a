import numpy as np
import pytest
from keras import ops
from scipy.optimize import linear_sum_assignment

from keras_marl import backend
from keras_marl.envs.builtin.matching import matched_costs
from tests.envs.builtin.helpers import assert_close


def by_scipy(costs):
    return np.array([table[linear_sum_assignment(table)] for table in costs])


@pytest.mark.parametrize("size", range(1, 13))
def test_finds_the_assignment_of_scipy(size):
    costs = np.random.default_rng(size).uniform(0, 3, (40, size, size)).astype("float32")
    match = backend.compile(matched_costs) if size == 10 else matched_costs
    assert_close(match(ops.convert_to_tensor(costs)), by_scipy(costs))


@pytest.mark.parametrize("size", [4, 8])
def test_ties_give_one_of_the_best_assignments(size):
    costs = np.random.default_rng(0).integers(0, 3, (100, size, size)).astype("float32")
    totals = np.sum(matched_costs(ops.convert_to_tensor(costs)), axis=1)
    assert totals.tolist() == by_scipy(costs).sum(axis=1).tolist()
