"""Saving and loading a trainer's weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_marl import checks
from keras_marl.algorithms.learner import Learner
from keras_marl.saving import archive, keras2_files, networks, sources
from keras_marl.training import capture, matching
from keras_marl.training.engine import Engine
from keras_marl.training.roster import Roster
from keras_marl.types import EnvSpec


def save_weights(engine: Engine, filepath: Any, overwrite: bool) -> None:
    path = networks.destination(filepath, ".h5", overwrite)
    archive.write(path, "weights", capture.everything(engine.roster, engine.counters))


def write_asset(engine: Engine, path: Path) -> None:
    """For the inside of a `.keras` file, which is written atomically as a whole."""
    archive.write_directly(path, "weights", capture.everything(engine.roster, engine.counters))


def load_weights(engine: Engine, filepath: Any, teams: Any, actors_only: bool) -> None:
    """Changes nothing unless all of it fits. A trainer without weights takes the file's env."""
    if keras2_files.holds_keras2(filepath):
        learners = choose(engine.roster, teams)
        return networks.assign(keras2_files.match(learners, filepath, strict=teams is None))
    found = sources.read(filepath)
    if not found:
        raise ValueError(f"'{filepath}' holds no weights: none of its teams learned.")
    first = next(iter(found.values())).contents
    roster = engine.roster if engine.bound else engine.roster_for(EnvSpec.from_config(first["env"]))
    learners = choose(roster, teams)
    by_hand = isinstance(filepath, Mapping)
    actors_only = actors_only or by_hand or "layers" not in first["teams"][0]
    try:
        if by_hand:
            learning = [agent for learner in learners for agent in learner.policy.agents]
            for agent in found.keys() - learning:
                raise ValueError(checks.unknown("learning agent", agent, learning)[:-1])
            learners = [x for x in learners if found.keys() & x.policy.agents]
        else:
            matching.check_agents(roster, learners, found, strict=teams is None)
        assignments = matching.match(roster, learners, found, actors_only)
    except ValueError as error:
        raise ValueError(f"Cannot load '{filepath}': {error}. Nothing was changed.") from None
    engine.adopt(roster)
    networks.assign(assignments)
    # A running fit keeps its own count, or a callback that rolls back would keep it from ending.
    if teams is None and not actors_only and not (engine.fit and engine.fit.begun):
        engine.counters.restore(first["counters"])


def set_weights(variables: Sequence[Any], arrays: Sequence[Any]) -> None:
    try:
        assignments = networks.pair(variables, [np.asarray(a) for a in arrays], "the trainer")
    except ValueError as error:
        problem = str(error).replace("in the file", "in the list")
        raise ValueError(f"Cannot set these weights: {problem}. Nothing was changed.") from None
    networks.assign(assignments)


def choose(roster: Roster, teams: Any) -> list[Learner]:
    """The learners that a name or a list of names stands for; all for `None`."""
    names = roster.learners if teams is None else [teams] if isinstance(teams, str) else teams
    if not names:
        raise ValueError("There is no learning team to load weights into.")
    for name in names:
        if name not in roster.learners:
            raise ValueError(checks.unknown("learning team", name, roster.learners))
    return [learner for name, learner in roster.learners.items() if name in names]
