"""Time and peak memory at ten times the usual agents, envs, replay and length. It needs Linux."""

import resource
import sys

import keras
from contenders import measure
from stopwatch import Stopwatch

USUAL = {"agents": 3, "envs": 16, "replay": 50_000, "length": 4}
ALGORITHMS = ("maddpg", "ppo", "ppo_unshared")


def run(case: str, seconds: float) -> None:
    """Trains in this process. A case is an algorithm, and after a `+`, what is ten times larger."""
    from keras_marl import MultiAgentTrainer, envs
    from keras_marl.algorithms import MADDPG, PPO

    name, _, grown = case.partition("+")
    sizes = {what: size * (10 if what == grown else 1) for what, size in USUAL.items()}
    algorithm = PPO(share_parameters=name == "ppo", rollout_length=128)
    if name == "maddpg":
        algorithm = MADDPG(replay_capacity=sizes["replay"])
    trainer, stopwatch = MultiAgentTrainer(algorithm, seed=0), Stopwatch(seconds, warmup=0)

    def after_iteration(batch: int, logs: dict[str, float]) -> None:
        trainer.stop_training = bool(logs["updates"] and stopwatch.mark(int(logs["steps"])))

    trainer.fit(
        envs.make("spread", N=sizes["agents"]),
        episodes=10**7,
        num_envs=sizes["envs"],
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=after_iteration)],
        verbose=0,
    )
    stopwatch.report(peak=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
