import numpy as np
from keras import ops
from numpy.testing import assert_array_equal

from keras_marl import backend
from keras_marl.rollout.exchange import Exchange


def test_it_gives_bit_for_bit_what_a_plain_program_does():
    def function(arrays, count):
        numbers, mask, key, _ = arrays
        results = {"numbers": ops.where(mask, numbers, 2.0), "mask": ~mask, "key": key + 1}
        return results, count + 1

    numbers = np.float32([[np.nan, -0.0, 1e-30], [np.inf, -1.5, 3]]).T
    arrays = (numbers, numbers != 3, np.uint32([2**32 - 2, 7]), None)
    exchange = Exchange(function)
    expected, _ = backend.to_numpy(backend.compile(function)(arrays, np.int32(0)))
    _, count = exchange(arrays, np.int32(0))
    found, count = exchange(arrays, count)
    assert int(count) == 2 and len(exchange.graphs) == 1
    for name, array in expected.items():
        assert_array_equal(found[name], array, strict=True)
        assert found[name].tobytes() == array.tobytes()
