"""Times JaxMARL's own IPPO script: `python jaxmarl_workloads.py ippo SECONDS`.

The script is not in JaxMARL's package, so the variable JAXMARL must name a clone of its repository.
"""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

os.environ["WANDB_MODE"] = "disabled"

import jax
import wandb
from omegaconf import OmegaConf
from stopwatch import Stopwatch


def main(seconds: float) -> None:
    folder = Path(os.environ["JAXMARL"], "baselines", "IPPO")
    config: Any = OmegaConf.to_container(OmegaConf.load(folder / "config" / "ippo_ff_mpe.yaml"))
    config["ACTIVATION"] = "relu"  # as in every other contender, and cheaper than its tanh
    stopwatch, steps = Stopwatch(seconds), 0

    def after_update(metrics: Any) -> None:
        nonlocal steps
        steps += config["NUM_ENVS"] * config["NUM_STEPS"]
        if stopwatch.mark(steps):
            stopwatch.report()
            sys.stdout.flush()
            os._exit(0)  # the whole training is one call, which nothing else can end

    wandb.log = after_update
    train = runpy.run_path(str(folder / "ippo_ff_mpe.py"))["make_train"](config)
    jax.block_until_ready(jax.jit(train)(jax.random.PRNGKey(0)))


if __name__ == "__main__":
    main(float(sys.argv[2]))
