import numpy as np
import pytest

from keras_marl import backend, envs
from tests.envs.builtin.helpers import ask, assert_close, start, step

STOP, GO = 0, 1
ROADS = range(2, 20, 3)


class Reference:
    """The rules as they are written: one car at a time, on a dict of cells."""

    def __init__(self, positions, vertical, turning):
        self.places = [(int(x), int(y)) for x, y in positions]
        self.vertical, self.turning = vertical.tolist(), turning.tolist()
        self.cells = {place: car for car, place in enumerate(self.places) if max(place) < 20}

    def along(self, car):
        return self.places[car][self.vertical[car]]

    def alive(self, car):
        return 0 <= self.along(car) < 20

    def cell(self, car, forward, sideways=0):
        x, y = self.places[car]
        return (x + sideways, y + forward) if self.vertical[car] else (x + forward, y + sideways)

    def approaching(self, car):
        return self.along(car) + 1 in ROADS

    def intended(self, car):
        if not self.approaching(car):
            return self.cell(car, 1)
        return self.cell(car, 1, 1) if self.turning[car] else self.cell(car, 2)

    def senders(self, car):
        behind = self.cell(car, -2 if self.along(car) - 1 in ROADS else -1)
        opposite = self.cell(car, 1, -1) if self.approaching(car) else None
        found = [self.cells.get(cell, -1) for cell in (behind, self.intended(car), opposite)]
        return [other if self.alive(car) and self.alive(other) else -1 for other in found]

    def step(self, actions):
        rewards, moved, collisions, stalls = np.zeros(len(actions)), set(), 0, 0
        for car in sorted(range(len(actions)), key=lambda car: -sum(self.places[car])):
            if self.along(car) >= 20:
                continue
            target, crossing, driven = (
                self.intended(car),
                self.approaching(car),
                self.along(car) > 0,
            )
            rewards[car] = 0.1 * self.alive(car)
            if driven and actions[car] == STOP:
                rewards[car] = -0.5
                stalls += crossing
            elif target not in self.cells:
                del self.cells[self.places[car]]
                self.places[car] = target
                if max(target) < 20:
                    self.cells[target] = car
                self.vertical[car] ^= crossing and self.turning[car]
                moved.add(car)
            elif driven:
                rewards[car] = (-5 if self.turning[car] else -10) if crossing else -1
                collisions += crossing and self.cells[target] in moved
        return rewards, collisions, stalls


@pytest.mark.parametrize(("cars", "steps"), [(40, 70), (150, 40)])
def test_equals_moving_one_car_at_a_time(cars, steps):
    env, rng = envs.make("traffic", N=cars), np.random.default_rng(0)
    advance = backend.compile(
        lambda state, actions, key: (
            env.senders(state), env.alive(state), env.step(state, actions, backend.Random(key))
        )
    )  # fmt: skip
    eagerness = np.array([[1.0], [0.9], [0.5]])
    state, seen, finished = start(env, 3), set(), False
    for time in range(steps):
        actions = (rng.random((3, cars)) < eagerness).astype("int32")
        senders, alive, result = backend.to_numpy(advance(state, actions, backend.make_key(time)))
        for index in range(3):
            reference = Reference(**{name: values[index] for name, values in state.items()})
            assert senders[index].tolist() == [reference.senders(car) for car in range(cars)]
            assert alive[index].tolist() == [reference.alive(car) for car in range(cars)]
            rewards, *counts = reference.step(actions[index])
            assert_close(result.rewards[index], rewards)
            assert_close(result.state["positions"][index], reference.places)
            assert result.state["vertical"][index].tolist() == reference.vertical
            assert [result.metrics[name][index] for name in ("collisions", "stalls")] == counts
            assert result.terminated[index] == (not reference.cells)
            seen |= set(rewards)
        state, finished = result.state, finished or result.terminated.any()
    assert seen == {0, 0.1, -0.5, -1, -5, -10}
    assert finished == (cars == 40)


def test_two_cars_conflict_exactly_when_their_intents_differ():
    env = envs.make("traffic", N=2)
    turning = [[0, 0], [1, 1], [0, 1], [1, 0]]
    state = start(env, 4, positions=[[1, 2], [2, 1]], vertical=[0, 1], turning=turning)
    result = step(env, state, [[GO, GO]] * 4)
    assert_close(result.rewards, [[0.1, 0.1], [0.1, 0.1], [0.1, -5], [0.1, -10]])
    assert result.metrics["collisions"].tolist() == [0, 0, 1, 1]
    assert result.state["positions"][:2].tolist() == [[[3, 2], [2, 3]], [[2, 3], [3, 2]]]


def test_the_longest_queue_follows_its_head():
    env = envs.make("traffic", N=14)
    queue = [[x, 2] for x in range(20) if x not in ROADS]
    state = start(env, 2, positions=queue, vertical=False, turning=False)
    result = step(env, state, [[GO] * 14, [GO] * 13 + [STOP]])
    assert result.state["positions"].tolist() == [[*queue[1:], [20, 2]], queue]


def test_what_a_car_and_its_critic_see():
    env = envs.make("traffic", N=4)
    positions = [[4, 2], [3, 2], [5, 3], [5, 1]]
    state = start(env, positions=positions, vertical=[0, 0, 1, 1], turning=[1, 0, 1, 0])
    assert ask(env.senders, state)[0].tolist() == [[1, 2, 3], [-1, 0, -1], [3, -1, -1], [-1, 2, 0]]
    assert ask(env.observe, state)[0, :2].tolist() == [[1, 1, 1, 1], [0, 0, 1, 0]]
    assert ask(env.central_state, state)[0, :2].tolist() == [[1, -1, 1, -1], [-1, 0, 1, 0]]


def test_the_intent_is_redrawn_only_after_a_crossing():
    env = envs.make("traffic", N=3)
    state = start(env, 400, positions=[[1, 2], [1, 5], [3, 8]], vertical=False, turning=True)
    after = step(env, state, [[GO, STOP, GO]] * 400).state
    assert_close(after["turning"].mean(axis=0), [0.5, 1, 1], 0.08)


def test_cars_queue_evenly_in_the_lanes():
    state = start(envs.make("traffic"), 200)
    positions = state["positions"]
    heads = {tuple(place) for place in positions[0, :12]}
    assert heads == {(0, road) for road in ROADS} | {(road, 0) for road in ROADS}
    assert (state["vertical"][:, :12] == (positions[:, :12, 1] == 0)).all()
    gaps = positions[:, :-12] - positions[:, 12:]
    assert not gaps.min(axis=-1).any()
    shares = np.bincount(gaps.max(axis=-1).astype(int).ravel()) / (200 * 28)
    assert_close(shares[:5], [0, 0.5, 0.25, 0.125, 0.0625], 0.02)
