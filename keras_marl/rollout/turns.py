"""Joins the moves of a turn-based env into transitions from one turn of an agent to its next."""

from typing import Any

import numpy as np

from keras_marl.players import Lineup
from keras_marl.types import Trajectory, tree_map


class Turns:
    """Holds each agent's last move until its next turn or its end shows what came of it."""

    def __init__(self, lineup: Lineup) -> None:
        self._members = [player.members for player in lineup.players]
        self._held: Trajectory | None = None

    def join(self, step: Trajectory) -> Trajectory:
        """From one step `[env, agent, ...]`, the row of the transitions that it completes."""
        moved = step.acted
        view, next_view = (
            # Each agent keeps the state of its own turn.
            view._replace(state=tree_map(lambda x: _for_each(x, moved.shape[1]), view.state))
            for view in (step.view, step.next_view)
        )
        held = self._held or step._replace(view=view)
        view, actions = _replace(moved, (view, step.actions), (held.view, held.actions))
        records = tuple(
            _replace(moved[:, members], new, old)
            for members, new, old in zip(self._members, step.records, held.records)
        )
        rewards = np.where(moved | ~held.acted, 0, held.rewards) + step.rewards
        complete = view.alive & (next_view.alive | step.terminated | step.truncated)
        row = Trajectory(
            view._replace(alive=complete),
            actions,
            rewards.astype("float32"),
            step.terminated,
            step.truncated,
            next_view,
            records,
        )
        self._held = row._replace(view=view._replace(alive=view.alive & ~complete))
        return row

    def drop(self, envs: np.ndarray) -> None:
        """Forgets the moves in some envs, whose episodes will never go on."""
        if held := self._held:
            self._held = held._replace(view=held.view._replace(alive=held.acted & ~envs[:, None]))


def _for_each(state: np.ndarray, agents: int) -> np.ndarray:
    return np.broadcast_to(state, (len(state), agents, state.shape[-1]))


def _replace(mask: np.ndarray, new: Any, old: Any) -> Any:
    def choose(new: np.ndarray, old: np.ndarray) -> np.ndarray:
        return np.where(mask.reshape(mask.shape + (1,) * (new.ndim - 2)), new, old)

    return tree_map(choose, new, old)
