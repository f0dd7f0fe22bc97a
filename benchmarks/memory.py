"""The memory of a fit that goes on long after its replay is full. It needs Linux."""

import os
from pathlib import Path

import keras

from keras_marl import MultiAgentTrainer
from keras_marl.algorithms import MADDPG
from keras_marl.callbacks import PrioritizedReplay

CAPACITY = 50_000


def show(epoch: int, logs: dict[str, float]) -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    print(f"{logs['steps']:9,.0f} steps: {pages * os.sysconf('SC_PAGESIZE') / 2**20:.1f} MiB")


if __name__ == "__main__":
    algorithm = MADDPG(batch_size=1024, update_every=100, replay_capacity=CAPACITY)
    MultiAgentTrainer(algorithm, seed=0).fit(
        "spread",
        steps=10 * CAPACITY,
        steps_per_epoch=CAPACITY,
        callbacks=[PrioritizedReplay(), keras.callbacks.LambdaCallback(on_epoch_end=show)],
        verbose=0,
    )
