"""What worker processes gain, as two ratios from alternating runs. See docs/scaling.md."""

import statistics
import time

import click
import gymnasium
import keras
import numpy as np
from mpe2 import simple_spread_v4

from keras_marl import MultiAgentTrainer
from keras_marl.algorithms import PPO

WAIT = 0.005


class Waiting(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(WAIT)
        return self.env.step(action)


class Timer(keras.callbacks.Callback):
    """Times whole iterations, updates included, from the end of the first, which compiles."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.marks = seconds, []

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        self.marks.append((time.perf_counter(), logs["steps"]))
        self.model.stop_training = self.marks[-1][0] - self.marks[0][0] >= self.seconds


def training(trainer: MultiAgentTrainer, env, num_envs: int, workers: int, seconds: float) -> float:
    timer = Timer(seconds)
    trainer.fit(env, 10**7, num_envs=num_envs, workers=workers, callbacks=[timer], verbose=0)
    (start, first), *_, (end, last) = timer.marks
    return (last - first) / (end - start)


def bare(seconds: float) -> float:
    """One mpe2 env with actions drawn beforehand, and nothing else."""
    env, steps = simple_spread_v4.parallel_env(), 0
    drawn = np.random.default_rng(0).integers(5, size=(25, len(env.possible_agents))).tolist()
    episode = [dict(zip(env.possible_agents, actions)) for actions in drawn]
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        env.reset()
        for actions in episode:
            env.step(actions)
        steps += len(episode)
    return steps / elapsed


@click.command(help=__doc__)
@click.option("--seconds", default=5.0, help="How long each run is timed.")
@click.option("--repeats", default=3)
@click.option("--num-envs", default=128, help="The mpe2 envs that PPO learns from.")
def main(seconds: float, repeats: int, num_envs: int) -> None:
    slow = MultiAgentTrainer(PPO(rollout_length=16), seed=0)
    spread = MultiAgentTrainer(PPO(share_parameters=True), seed=0)

    def waiting() -> gymnasium.Env:
        return Waiting(gymnasium.make("CartPole-v1"))

    contenders = {
        "waiting env, 4 workers": lambda: training(slow, waiting, 16, 4, seconds),
        "waiting env, no workers": lambda: training(slow, waiting, 16, 0, seconds),
        "mpe2, PPO with 2 workers": lambda: training(
            spread, simple_spread_v4.parallel_env, num_envs, 2, seconds
        ),
        "mpe2, one bare env": lambda: bare(seconds),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            rates[name].append(measure())
            click.echo(f"{name}: {rates[name][-1]:,.0f} steps/s")
    medians = [(name, statistics.median(measured)) for name, measured in rates.items()]
    for (name, ours), (other, theirs) in zip(medians[::2], medians[1::2]):
        click.echo(f"{name} / {other}: {ours:,.0f} / {theirs:,.0f} = {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
