"""The policy step: `(observations, inboxes, memories) -> (outputs, messages, memories)`.

Acting, training and evaluating all run this one step.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_marl import backend
from keras_marl.backend import Random
from keras_marl.communication import Channel, graph
from keras_marl.communication.link import Link
from keras_marl.models.bank import Bank
from keras_marl.models.distributions import Distributions
from keras_marl.models.network import Network
from keras_marl.models.normalizer import Normalizer
from keras_marl.players import Decision, Player
from keras_marl.tensors import straight_through, where
from keras_marl.types import Carry, EnvSpec, Faults, Record, Tensor, Trajectory, View, tree_map


@dataclasses.dataclass(frozen=True)
class Exploration:
    """How a team explores, besides acting at random with probability epsilon.

    `style` is `"sample"` to draw from the policy, `"noise"` to perturb its mode, or `"mode"`.
    With `theta`, the noise is an Ornstein-Uhlenbeck process of time step `dt`. `epsilon` is the
    least probability of a random action, for a team that has no schedule because it does not learn.
    """

    style: str = "mode"
    scale: float = 0.0
    theta: float | None = None
    dt: float = 1.0
    epsilon: float = 0.0


class Step(NamedTuple):
    outputs: Tensor  # [..., agent, output]: logits, action values, or a Box's parameters
    inbox: Tensor
    received: Tensor  # bool [..., agent, slot]
    carry: Carry
    faults: Faults = Faults()  # those under which the inbox arrived


class TeamPolicy(Player):
    """The actors of the agents at `members` of an env, with their message heads and channel."""

    def __init__(
        self,
        name: str,
        spec: EnvSpec,
        members: Sequence[int],
        actors: Sequence[Network],
        speakers: Sequence[Network] = (),
        channel: Channel | None = None,
        normalizer: Normalizer | None = None,
        exploration: Exploration | None = None,
    ) -> None:
        super().__init__(name, spec, members)
        self.normalizer, self.exploration = normalizer, exploration or Exploration()
        sizes = [spec.observations[member].size for member in members]
        self.actors = Bank(actors, sizes)
        self.speakers = Bank(speakers, sizes) if speakers else None
        self.link = (
            Link(channel or Channel(), speakers[0].size, spec, members) if speakers else None
        )
        graph.check_radius(spec, self.actors.radius)
        gaussian = any(actor.sizes().head == "gaussian" for actor in actors)
        self.distributions = Distributions(self.layouts, gaussian, spec.action_size)
        self.stateful = bool(self.actors.memory_size or self.link)

    def moved(
        self,
        name: str,
        spec: EnvSpec,
        members: Sequence[int],
        greedy: bool,
        channel: Channel | None = None,
    ) -> "TeamPolicy":
        """The same networks, acting for agents of another env or through another channel."""
        # In the order that it learned in, which is that of the slots of an inbox.
        if all(spec.agents[member] in self.agents for member in members):
            members = sorted(members, key=lambda member: self.agents.index(spec.agents[member]))
        sources = [self._source_for(spec.agents[member]) for member in members]
        moved = TeamPolicy(
            name,
            spec,
            members,
            [self.actors.networks[source] for source in sources],
            [self.speakers.networks[source] for source in sources] if self.speakers else (),
            channel or (self.link.channel if self.link else None),
            self.normalizer,
            Exploration() if greedy else self.exploration,
        )
        inbox_size = moved.link.inbox_size if moved.link else 0
        for member, source, actor in zip(members, sources, moved.actors.networks):
            agent, observation = spec.agents[member], spec.observations[member]
            trained = self.spec.observations[self.members[source]]
            sizes = dataclasses.replace(
                actor.sizes(), observation=observation, entities=spec.entities
            )
            resizable = self.normalizer is None and self.link is None
            if not actor.fits(sizes) or (observation != trained and not resizable):
                raise ValueError(_other_space(agent, "observation", trained, observation))
            if spec.actions[member] != self.layouts[source]:
                raise ValueError(
                    _other_space(agent, "action", self.layouts[source], spec.actions[member])
                )
            if inbox_size != sizes.context_size:
                raise ValueError(
                    f"{agent!r} learned with an inbox of {sizes.context_size} numbers, but would "
                    f"have one of {inbox_size} here. A talking team must keep its size and graph."
                )
        return moved

    def _source_for(self, agent: str) -> int:
        if agent in self.agents:
            return self.agents.index(agent)
        if len(self.actors.groups) == 1 and self.normalizer is None:
            return 0
        raise ValueError(
            f"There is no actor for {agent!r}: team {self.name!r} was built for "
            f"{', '.join(self.agents)}. Only a team that shares one network, without "
            "`normalize_observations`, can take on new agents."
        )

    def initial_carry(self, num_envs: int) -> Carry:
        def zeros(size: int) -> Tensor:
            return np.zeros((num_envs, len(self.members), size), "float32") if size else None

        correlated = self.exploration.theta is not None
        carry = Carry(
            zeros(self.actors.memory_size), noise=zeros(correlated * self.spec.action_size)
        )
        return self.link.empty(carry, num_envs) if self.link else carry

    def blank_record(self, num_envs: int) -> Record:
        alive = np.zeros((num_envs, len(self.members)), bool)
        faults = self.draw_faults(alive, Random(backend.make_key(0)))
        return Record(
            self.initial_carry(num_envs)._replace(noise=None),
            tree_map(np.zeros_like, backend.to_numpy(faults)),
            alive.astype("float32") if self.exploration.style == "sample" else None,
        )

    def draw_faults(self, alive: Tensor, random: Random) -> Faults:
        return self.link.draw(alive, random) if self.link else Faults()

    def own_view(self, view: View) -> View:
        """The team's part of an env's view, as its networks take it."""
        return self.scale(graph.team_view(view, self.members))

    def scale(self, view: View) -> View:
        if self.normalizer is None:
            return view
        scaled = self.normalizer.scale(view.observations, view.alive, self.agents)
        return view._replace(observations=scaled)

    def step(self, view: View, carry: Carry, faults: Faults) -> Step:
        """One step on the team's own view, over any leading axes."""
        carry = _forget(carry, view)
        inbox, received = self.link.deliver(carry, view, faults) if self.link else (None, None)
        links = graph.links(view, self.members, self.actors.radius) if self.actors.attends else None
        outputs, memory = self.actors.step(view.observations, carry.memory, inbox, links)
        if memory is not None:
            carry = carry._replace(memory=where(view.alive, memory, carry.memory))
        if self.link:
            carry = self.link.send(carry, self._speak(view, memory), view.alive)
        return Step(outputs, inbox, received, carry, faults)

    def unroll(self, view: View, record: Record, pinned: Tensor = None) -> Step:
        """Repeats recorded steps through time with the present weights, differentiably.

        Where `pinned` `[time, env]` holds, the carry takes its recorded value but keeps its
        gradient. That joins steps which were acted with older weights to those which follow.
        """
        if not self.stateful:
            return self.step(view, Carry(), Faults())
        recurrent = bool(self.actors.memory_size)

        def advance(carry: Carry, row: tuple[Tensor, ...]) -> tuple[Carry, Step | Carry]:
            now, faults, messages, pin, recorded = row
            if pin is not None:
                carry = tree_map(
                    lambda r, c: where(pin, straight_through(r, c), c), recorded, carry
                )
            if recurrent:
                step = self.step(now, carry, faults)
                return step.carry, step
            assert self.link
            return self.link.send(_forget(carry, now), messages, now.alive), carry

        # Without memory only the channel is sequential, and the networks take all steps at once.
        messages = None if recurrent else self._speak(view, None)
        rows = (view, record.faults, messages, pinned, None if pinned is None else record.carry)
        results = backend.scan(advance, tree_map(lambda x: x[0], record.carry), rows)[1]
        return results if recurrent else self.step(view, results, record.faults)

    def act(
        self, view: View, carry: Carry, random: Random, epsilon: Tensor, given: Tensor = None
    ) -> Decision:
        view = self.own_view(view)
        faults = self.draw_faults(view.alive, random)
        step = self.step(view, carry, faults)
        record = Record(carry._replace(noise=None), faults)
        carry, style = step.carry, self.exploration.style
        if epsilon is None or style == "mode":
            actions = self.distributions.mode(step.outputs, view.legal)
        elif style == "sample":
            actions = self.distributions.sample(step.outputs, view.legal, random)
            chances = self.distributions.log_probability(step.outputs, view.legal, actions)
            record = record._replace(log_probabilities=chances)
        else:
            noise = self._noise(carry.noise, (*view.alive.shape, self.spec.action_size), random)
            carry = carry if carry.noise is None else carry._replace(noise=noise)
            actions = self.distributions.perturbed(step.outputs, view.legal, noise, random)
        if epsilon is not None and style != "sample":
            epsilon = ops.maximum(epsilon, self.exploration.epsilon)
            at_random = self.distributions.uniform(view.alive, view.legal, random)
            actions = where(random.bernoulli(view.alive.shape, epsilon), at_random, actions)
        return Decision(actions, carry, record, self._message_counts(step))

    def next_step(self, batch: Trajectory, record: Record, random: Random) -> tuple[View, Step]:
        """The team's own next views in a batch, and the step that it would take on each."""
        carry = self.unroll(self.own_view(batch.view), record).carry if self.stateful else Carry()
        view = self.own_view(batch.next_view)
        return view, self.step(view, carry, self.draw_faults(view.alive, random))

    def next_actions(self, batch: Trajectory, record: Record, random: Random) -> Tensor:
        view, step = self.next_step(batch, record, random)
        if self.exploration.style == "sample":
            return self.distributions.sample(step.outputs, view.legal, random)
        return self.distributions.mode(step.outputs, view.legal)

    @property
    def metrics(self) -> dict[str, str]:
        if self.link is None:
            return {}
        counts = {"messages_sent": "sum", "messages_delivered": "sum", "message_size": "last"}
        return {f"{name}/{self.name}": reduction for name, reduction in counts.items()}

    @property
    def reads(self) -> set[str]:
        radii = (self.actors.radius, self.link and self.link.channel.radius)
        fields = {"senders"} if self.link or self.actors.attends else set()
        return fields | ({"positions"} if any(r is not None for r in radii) else set())

    def _speak(self, view: View, memory: Tensor) -> Tensor:
        assert self.speakers
        return self.speakers.step(view.observations, None, memory)[0]

    def _noise(self, previous: Tensor, shape: Sequence[int], random: Random) -> Tensor:
        scale, theta, dt = self.exploration.scale, self.exploration.theta, self.exploration.dt
        if theta is None:
            return scale * random.normal(shape)
        return (1 - theta * dt) * previous + scale * math.sqrt(dt) * random.normal(shape)

    def _message_counts(self, step: Step) -> dict[str, Tensor]:
        if self.link is None:
            return {}
        sent = ops.sum(step.carry.outbox[..., 0, -1], axis=-1)
        delivered = ops.sum(ops.cast(step.received, "float32"), axis=(-2, -1))
        size = ops.full_like(sent, self.link.bits_per_message)
        return dict(zip(self.metrics, (sent, delivered, size)))


def _other_space(agent: str, kind: str, trained: Any, found: Any) -> str:
    return (
        f"The {kind} space of {agent!r} is {found.space} in this env, but its actor was built for "
        f"{trained.space}. Use an env with the same spaces, or a new trainer."
    )


def _forget(carry: Carry, view: View) -> Carry:
    return tree_map(lambda values: where(~view.fresh, values), carry)
