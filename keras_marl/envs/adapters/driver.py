"""The one form into which every env interface is brought."""

import abc
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# An agent as its env names it: nearly always a string, but PettingZoo allows any key.
Agent = Any


class Moment(NamedTuple):
    """What one env gave at a reset or step, in its own objects, which it may soon overwrite."""

    observations: Mapping[Agent, Any]  # at least of those who are acting or truncated
    infos: Mapping[Agent, Any]
    acting: Sequence[Agent]  # who is to act next
    rewards: Mapping[Agent, Any] = {}  # only of those who were in the episode before the step
    terminated: Sequence[Agent] = ()
    truncated: Sequence[Agent] = ()
    over: bool = False

    def cut(self, agents: Any) -> "Moment":
        """This moment as the end of its episode: those of `agents` who go on are truncated."""
        ended = (*self.terminated, *self.truncated)
        going = [agent for agent in self.acting if agent in agents and agent not in ended]
        return self._replace(acting=(), truncated=[*self.truncated, *going], over=True)


class Driver(abc.ABC):
    """Resets and steps one env of some interface."""

    turn_based = False
    single_agent = False
    # Reductions of the metrics that the interface itself defines.
    metrics: Mapping[str, str] = {}

    def __init__(self, env: Any) -> None:
        self.env = env
        self._reset_takes_seed = _takes_seed(env)
        self._seed = None if self._reset_takes_seed else _find_method(env, "seed", 0)
        self._state = _find_method(env, "state")

    @abc.abstractmethod
    def spaces(self) -> dict[Agent, tuple[Any, Any]]:
        """Each possible agent's observation and action space; called after a reset."""

    @abc.abstractmethod
    def reset(self, seed: int) -> Moment:
        """Starts an episode."""

    @abc.abstractmethod
    def step(self, actions: dict[Agent, Any], last: bool) -> Moment:
        """Takes the acting agents' actions; if `last`, the episode is cut off after them."""

    def state(self) -> Any:
        """The central state, or `None` if the env has none."""
        return self._state and self._state()

    def _reset_env(self, seed: int) -> Any:
        if self._reset_takes_seed:
            return self.env.reset(seed=seed)
        if self._seed:
            self._seed(seed)
        return self.env.reset()


def settle(
    acted: Sequence[Agent],
    present: Sequence[Agent],
    observations: Mapping[Agent, Any],
    rewards: Mapping[Agent, Any],
    terminations: Mapping[Agent, Any],
    truncations: Mapping[Agent, Any],
    infos: Mapping[Agent, Any],
    last: bool,
) -> Moment:
    """The moment after a simultaneous step, from flags that may be stale, doubled or missing."""
    acting = [
        agent
        for agent in present
        if not (terminations.get(agent) or truncations.get(agent))
        # Some envs go on listing an agent that has ended, but stop observing for it.
        and (agent in observations or agent in acted)
    ]
    terminated, truncated = [], []
    if acting != acted:
        for agent in acted:
            if truncations.get(agent) and not terminations.get(agent):
                truncated.append(agent)
            elif agent not in acting:
                terminated.append(agent)
    earned = {agent: rewards.get(agent, 0.0) for agent in acted}
    moment = Moment(observations, infos, acting, earned, terminated, truncated, not acting)
    return moment.cut(acted) if last else moment


def layers(env: Any) -> Iterator[Any]:
    """The env and those that it wraps, outermost first."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        inner = (getattr(env, name, None) for name in ("aec_env", "env"))
        env = next((other for other in inner if hasattr(other, "step")), None)


def find_attribute(env: Any, name: str) -> Any:
    """An attribute of the env or of one that it wraps, since few wrappers pass them on."""
    found = (getattr(layer, name, None) for layer in layers(env))
    return next((value for value in found if value is not None), None)


def unpack(result: Any, env: Any, *sizes: int) -> Any:
    """What `step` returned, if it has as many values as the interface says."""
    if not isinstance(result, tuple | list) or len(result) not in sizes:
        received = f"{len(result)} values" if isinstance(result, tuple | list) else repr(result)
        raise ValueError(
            f"{type(env).__name__}.step must return {sizes[0]} values. Received: {received}."
        )
    return result


def _find_method(env: Any, name: str, *arguments: Any) -> Any:
    method = find_attribute(env, name)
    try:
        inspect.signature(method).bind(*arguments)
    except (TypeError, ValueError):
        return None
    return method


def _takes_seed(env: Any) -> bool:
    for layer in layers(env):
        try:
            parameters = inspect.signature(layer.reset).parameters
        except (AttributeError, ValueError):
            return False
        if "seed" in parameters:
            return True
        # A wrapper's `**kwargs` only hands the question on to the env inside.
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return False
    return _find_method(env, "seed", 0) is None
