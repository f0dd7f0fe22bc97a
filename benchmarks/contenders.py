"""Runs each timing in a process of its own, so that none inherits threads, memory or programs."""

import json
import subprocess
import sys
import time
from pathlib import Path

import click

PEERS = ("agilerl", "benchmarl", "jaxmarl", "sb3")


def measure(
    script: str, workload: str, seconds: float, python: str = sys.executable
) -> dict[str, float]:
    """The script's report, with `start`: the seconds from its launch to its first update."""
    command = [python, str(Path(__file__).with_name(script)), workload, str(seconds)]
    launched = time.time()
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise click.ClickException(f"{script} {workload} failed:\n{finished.stderr[-2000:]}")
    report = json.loads(finished.stdout.splitlines()[-1])
    return report | {"start": report["first_update"] - launched}
