"""Times Stable-Baselines3's PPO at its defaults: `python sb3_workloads.py cartpole SECONDS`."""

import sys

from stable_baselines3 import PPO
from stopwatch import Stopwatch


def main(seconds: float) -> None:
    stopwatch, learner = Stopwatch(seconds), PPO("MlpPolicy", "CartPole-v1", seed=0)
    learner.learn(learner.n_steps)
    while not stopwatch.mark(learner.num_timesteps):
        learner.learn(learner.n_steps, reset_num_timesteps=False)
    stopwatch.report()


if __name__ == "__main__":
    main(float(sys.argv[2]))
