"""Times the workloads in BenchMARL's own loop: `python benchmarl_workloads.py WORKLOAD SECONDS`."""

import contextlib
import os
import sys
import tempfile
from typing import Any

os.environ |= {"WANDB_MODE": "disabled", "TQDM_DISABLE": "1", "SDL_VIDEODRIVER": "dummy"}

import torch
from benchmarl import algorithms, experiment, models
from benchmarl.environments.pettingzoo.common import PettingZooClass
from benchmarl.experiment.callback import Callback
from mpe2.simple_spread import simple_spread
from stopwatch import Finished, Stopwatch
from torchrl.envs import PettingZooWrapper

QUIET = {"loggers": [], "create_json": False, "evaluation": False, "render": False}
IPPO = {
    "prefer_continuous_actions": False,
    "on_policy_n_envs_per_worker": 16,
    "on_policy_collected_frames_per_batch": 2048,
    "on_policy_n_minibatch_iters": 4,
    "on_policy_minibatch_size": 2048 // 4,
    "max_n_frames": 2048 * 1000,
}
MADDPG = {
    "share_policy_params": False,
    "off_policy_collected_frames_per_batch": 100,
    "off_policy_n_optimizer_steps": 1,
    "off_policy_train_batch_size": 1024,
}


class Spread(PettingZooClass):
    """BenchMARL's own task looks for the env in PettingZoo, from which it has moved to mpe2."""

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int, device: Any) -> Any:
        def make() -> PettingZooWrapper:
            env = simple_spread.parallel_env(continuous_actions=continuous_actions)
            return PettingZooWrapper(
                env, return_state=True, categorical_actions=True, seed=seed, device=device
            )

        return make


class Timer(Callback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.stopwatch = stopwatch

    def on_train_end(self, *_: Any) -> None:
        if self.stopwatch.mark(self.experiment.total_frames):
            raise Finished


def main(workload: str, seconds: float) -> None:
    torch.set_num_threads(1)
    stopwatch = Stopwatch(seconds)
    if workload == "ippo":
        algorithm, settings = algorithms.IppoConfig.get_from_yaml(), IPPO
    else:
        algorithm = algorithms.MaddpgConfig.get_from_yaml()
        algorithm.share_param_critic = False
        settings = MADDPG | {"off_policy_n_envs_per_worker": 1 if "+one" in workload else 20}
    layers = models.MlpConfig([64, 64], torch.nn.Linear, torch.nn.ReLU)
    task = Spread("SIMPLE_SPREAD", {"max_cycles": 25})
    config = experiment.ExperimentConfig.get_from_yaml()
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Finished):
        for name, value in (QUIET | settings | {"save_folder": folder}).items():
            setattr(config, name, value)
        callbacks = [Timer(stopwatch)]
        experiment.Experiment(task, algorithm, layers, 0, config, callbacks=callbacks).run()
    stopwatch.report()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
