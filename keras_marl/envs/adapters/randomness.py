"""Seeds for envs, and global generators of their own for those that draw from such."""

import random
from typing import Any

import numpy as np

# Exchanging the state of Python's generator costs more than a small env's step, so it stops
# after this many calls in which the env never drew from it.
_TRIAL_CALLS = 64


class Randomness:
    """The randomness of env number `index` under one seed.

    Inside `with`, `np.random` and `random` are this env's alone. So an env that draws from them
    is reproducible, and one that seeds them disturbs neither other envs nor the user's program.
    """

    def __init__(self, seed: int, index: int) -> None:
        seeds, numpy, python = np.random.SeedSequence(seed, spawn_key=(index,)).spawn(3)
        self._seeds = np.random.default_rng(seeds)
        self._numpy: Any = np.random.MT19937(numpy)
        self._python = self._unused = random.Random(int(python.generate_state(1)[0])).getstate()
        self._trials = _TRIAL_CALLS

    def next_seed(self) -> int:
        """Each episode gets one, since many envs make a new generator at every reset."""
        return int(self._seeds.integers(2**31 - 1))

    def __enter__(self) -> None:
        self._exchange()

    def __exit__(self, *error: object) -> None:
        self._exchange()
        if self._trials > 0:
            self._trials = self._trials - 1 if self._python == self._unused else -1

    def _exchange(self) -> None:
        other = np.random.get_bit_generator()  # type: ignore[attr-defined]
        np.random.set_bit_generator(self._numpy)  # type: ignore[attr-defined]
        self._numpy = other
        if self._trials:
            state = random.getstate()
            random.setstate(self._python)
            self._python = state
