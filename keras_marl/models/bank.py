"""One network for each agent of a team, applied over the agent axis."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_marl import backend
from keras_marl.models.network import Network
from keras_marl.tensors import merge, pad_to, pick, where
from keras_marl.types import Tensor, View


class Bank:
    """Networks of one role. Agents that share a network pass through it as one batch.

    Args:
        networks: Each agent's network.
        observation_sizes: Each agent's observation size, without padding.
        used: bool `[agent, column]`, the columns of the context that are not padding.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        observation_sizes: Sequence[int],
        used: np.ndarray | None = None,
    ) -> None:
        self.networks = list(networks)
        self._observation_sizes, self._used = observation_sizes, used
        members: dict[int, list[int]] = {}
        for agent, network in enumerate(networks):
            members.setdefault(id(network), []).append(agent)
        self.groups = list(members.values())
        self.memory_size = max(network.memory_size for network in networks)
        self.attends, self.radius = networks[0].attends, networks[0].radius

    def step(
        self, observations: Tensor, memory: Tensor, context: Tensor, links: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        """Outputs and the next memory, all `[..., agent, size]`."""
        outputs, memories = [], []
        for group in self.groups:
            own, own_memory, own_context = (
                None if values is None else pick(values, group, -2)
                for values in (observations, memory, context)
            )
            if own_context is not None and self._used is not None:
                own_context = pick(own_context, used_columns(self._used, group), -1)
            own = pick(own, range(self._observation_sizes[group[0]]), -1)
            output, own_memory = self.networks[group[0]].step(own, own_memory, own_context, links)
            outputs.append(output)
            memories.append(own_memory)
        size = max(output.shape[-1] for output in outputs)
        merged = merge([pad_to(output, size) for output in outputs], self.groups, -2)
        return merged, merge(memories, self.groups, -2) if self.memory_size else None

    def unroll(
        self, view: View, memory: Tensor, context: Tensor, links: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs through time, with the memory before and after each step.

        `memory` is that before the first step, or `None` for an empty one.
        """
        if not self.memory_size:
            return self.step(view.observations, None, context, links)[0], None, None

        def advance(memory: Tensor, row: tuple[View, Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
            now, context = row
            before = where(~now.fresh, memory)
            outputs, after = self.step(now.observations, before, context)
            after = where(now.alive, after, before)
            return after, (outputs, before, after)

        if memory is None:
            memory = ops.zeros((*view.alive.shape[1:], self.memory_size))
        return backend.scan(advance, memory, (view, context))[1]


def used_columns(used: np.ndarray, group: Sequence[int]) -> list[int]:
    """The columns of a context that hold something for any agent of the group."""
    return np.flatnonzero(used[list(group)].any(axis=0)).tolist()
