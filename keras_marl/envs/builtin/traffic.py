"""The traffic intersections of A3C3."""

import dataclasses
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from keras import ops

from keras_marl import backend, checks
from keras_marl.backend import Random
from keras_marl.envs.base import State, Transition
from keras_marl.envs.builtin import common
from keras_marl.tensors import where
from keras_marl.types import Tensor

SIDE = 20
ROADS = np.arange(2, SIDE, 3)
LANES = 2 * len(ROADS)

# A cell is the one number x + ROW * y; a row has room for the queues off the map.
ROW = 2**15
NOWHERE = 2**30


class Layout(NamedTuple):
    """Where each car is, and the cells that matter to it; all `[env, car]`."""

    along: Tensor  # its coordinate along its road
    approaching: Tensor  # a crossing is next
    cell: Tensor
    behind: Tensor
    intended: Tensor
    opposite: Tensor  # the crossing's other approach cell


@dataclasses.dataclass(frozen=True)
class Traffic(common.BuiltinEnv):
    """Cars cross a grid of one-way roads, each knowing only its own intent to turn.

    Args:
        N: The number of cars.
        max_cycles: Steps after which an episode is truncated.
    """

    N: int = 40
    max_cycles: int = 500

    metrics = {"collisions": "sum", "stalls": "sum"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(checks.count, "N")
        self._set_teams(agent=self.N)

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Box(0.0, 1.0, (4,), np.float32)

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2)

    def reset(self, num_envs: int, random: Random) -> State:
        shape, cars = (num_envs, self.N), np.arange(self.N)
        # Cars take the lanes in turn; odd lanes head in y.
        vertical, road = cars % 2 == 1, ROADS[cars % LANES // 2].astype("float32")
        gaps = 1 + ops.floor(-ops.log2(random.uniform(shape)))  # geometric, from 1
        leads = (cars[:, None] < cars) & (cars[:, None] % LANES == cars % LANES)
        along = -ops.matmul(gaps, leads.astype("float32"))
        x, y = ops.where(vertical, road, along), ops.where(vertical, along, road)
        return {
            "positions": ops.stack([x, y], axis=-1),
            "vertical": ops.broadcast_to(vertical, shape),
            "turning": random.bernoulli(shape),
        }

    def step(self, state: State, actions: Tensor, random: Random) -> Transition:
        layout, turning = _layout(state), state["turning"]
        driven = (layout.along > 0) & (layout.along < SIDE)
        goes = (layout.along <= 0) | (driven & (actions > 0))
        yields, free = _right_of_way(layout, goes)
        moves = goes & ~yields & free

        crosses = moves & layout.approaching
        turns, vertical = crosses & turning, state["vertical"]
        heading = common.floats(ops.stack([turns | ~vertical, turns | vertical], axis=-1))
        stride = common.floats(moves) + common.floats(crosses & ~turning)
        state = {
            "positions": state["positions"] + stride[..., None] * heading,
            "vertical": vertical ^ turns,
            "turning": ops.where(crosses, random.bernoulli(turning.shape), turning),
        }
        blocked = ops.where(layout.approaching, ops.where(turning, -5.0, -10.0), -1.0)
        rewards = ops.where(driven & ~moves, ops.where(goes, blocked, -0.5), 0.1)
        metrics = {
            "collisions": ops.sum(common.floats(yields & free), axis=1),
            "stalls": ops.sum(common.floats(layout.approaching & ~goes), axis=1),
        }
        all_left = ops.all(_along(state) >= SIDE, axis=1)
        return Transition(state, where(_on_map(layout.along), rewards), all_left, metrics)

    def observe(self, state: State) -> Tensor:
        return common.side_by_side(state["turning"], _neighbors(state) >= 0)

    def alive(self, state: State) -> Tensor:
        return _on_map(_along(state))

    def senders(self, state: State) -> Tensor:
        return ops.right_shift(_neighbors(state), 1)

    def central_state(self, state: State) -> Tensor:
        """Each car's intent and its neighbours': 1 to turn, -1 to go straight, 0 for no car."""
        neighbors = _neighbors(state)
        theirs = where(neighbors >= 0, 2 * ops.bitwise_and(neighbors, 1) - 1)
        return common.side_by_side(ops.where(state["turning"], 1.0, -1.0), theirs)


def _along(state: State) -> Tensor:
    x, y = state["positions"][..., 0], state["positions"][..., 1]
    return ops.cast(ops.where(state["vertical"], y, x), "int32")


def _on_map(along: Tensor) -> Tensor:
    return (along >= 0) & (along < SIDE)


def _layout(state: State) -> Layout:
    along, place = _along(state), ops.cast(state["positions"], "int32")
    cell = place[..., 0] + ROW * place[..., 1]
    forward, diagonal = ops.where(state["vertical"], ROW, 1), ROW + 1
    among_crossings = (along > 0) & (along < SIDE - 1)
    approaching = among_crossings & ops.equal(along % 3, 1)
    just_crossed = among_crossings & ops.equal(along % 3, 0)
    across = ops.where(state["turning"], diagonal, 2 * forward)
    return Layout(
        along,
        approaching,
        cell,
        cell - ops.where(just_crossed, 2 * forward, forward),
        cell + ops.where(approaching, across, forward),
        ops.where(approaching, cell + 2 * forward - diagonal, -NOWHERE),
    )


def _look_up(wanted: Tensor, cells: Tensor, values: Tensor) -> Tensor:
    """The value of the car whose cell is `wanted`, or -1; all `[env, car]`."""
    found = ops.equal(cells[:, :, None], wanted[:, None])
    return ops.max(ops.where(found, values[..., None], -1), axis=1)


def _neighbors(state: State) -> Tensor:
    """`[env, car, slot]`: twice the neighbour's index plus its intent, or -1 for nobody."""
    layout = _layout(state)
    on_map = _on_map(layout.along)
    values = 2 * ops.arange(on_map.shape[1], dtype="int32") + ops.cast(state["turning"], "int32")
    cells = ops.where(on_map, layout.cell, NOWHERE)
    slots = (layout.behind, layout.intended, layout.opposite)
    found = ops.stack([_look_up(wanted, cells, values) for wanted in slots], axis=-1)
    return where(on_map, found, -1)


def _right_of_way(layout: Layout, goes: Tensor) -> tuple[Tensor, Tensor]:
    """Which cars lose their intended cell to a rival, and whose cell is left by its occupant.

    This equals moving the cars one at a time by descending x + y. An occupant always moves before
    the cars that want its cell, so a queue moves if its head does. Rivals have equal x + y, and
    the lower index goes first.
    """
    num_envs, count = goes.shape
    cars = np.arange(count, dtype="int32")[None]
    first_claim = _look_up(layout.intended, ops.where(goes, layout.intended, NOWHERE), count - cars)
    yields = goes & layout.approaching & (first_claim > count - cars)

    # Each car points to the car that it waits for, or to one of two ends, which point to
    # themselves. Following the pointers doubles their reach.
    free, blocked = count, count + 1
    cells = ops.where(layout.along < SIDE, layout.cell, NOWHERE)
    ahead = _look_up(layout.intended, cells, ops.where(goes & ~yields, cars, blocked))
    ends = np.tile(np.array([free, blocked], "int32"), (num_envs, 1))
    pointers = ops.concatenate([ops.where(ahead < 0, free, ahead), ends], axis=1)
    pointers = backend.repeat(
        (count - 1).bit_length(),
        lambda _, pointers: backend.gather(pointers, pointers, axis=1, batch_axes=1),
        pointers,
    )
    return yields, ops.equal(pointers[:, :count], free)
