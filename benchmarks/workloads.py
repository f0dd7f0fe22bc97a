"""Times one workload through `fit`: `python benchmarks/workloads.py WORKLOAD SECONDS`."""

import functools
import sys

import keras
from mpe2 import simple_spread_v4
from stopwatch import Stopwatch

from keras_marl import MultiAgentTrainer, envs
from keras_marl.algorithms import MADDPG, PPO
from keras_marl.callbacks import PrioritizedReplay
from keras_marl.models import MLPCritic


class Timer(keras.callbacks.Callback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.stopwatch = stopwatch

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        if logs["updates"] and self.stopwatch.mark(int(logs["steps"])):
            self.model.stop_training = True


def main(workload: str, seconds: float) -> None:
    name, *options = workload.split("+")
    if name == "maddpg":
        algorithm = MADDPG(critic=MLPCritic(), batch_size=1024, update_every=100)
    else:
        algorithm = PPO(share_parameters=True, rollout_length=128, update_epochs=4, minibatches=4)
    make = simple_spread_v4.parallel_env if "mpe2" in options else envs.make
    names = () if "mpe2" in options else ("spread",)
    factory = functools.partial(make, *names, continuous_actions=name == "maddpg")
    timer = Timer(Stopwatch(seconds))
    MultiAgentTrainer(algorithm, seed=0).fit(
        factory,
        episodes=10**7,
        num_envs=16,
        callbacks=[timer, *([PrioritizedReplay()] if "priorities" in options else [])],
    )
    timer.stopwatch.report()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
