"""PettingZoo's tic-tac-toe, with one player's result as metrics."""

from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import BaseWrapper


class Refereed(BaseWrapper):
    """Wraps the raw game, which raises an error at an illegal move."""

    def __init__(self, player: str) -> None:
        super().__init__(tictactoe_v3.raw_env())
        self._player = player

    def step(self, action: int | None) -> None:
        super().step(action)
        if action is not None and all(self.terminations.values()):
            reward = self.rewards[self._player]
            for info in self.infos.values():
                info.update(won=reward > 0, lost=reward < 0)
