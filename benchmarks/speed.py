"""Steps per second beside AgileRL, as ratios from alternating runs. See docs/speed.md."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import click

# Each ratio is of two contenders: a workload with its options, or AgileRL on a workload.
RATIOS = {
    "maddpg": ("maddpg", "agilerl maddpg"),
    "maddpg-mpe2": ("maddpg+mpe2", "agilerl maddpg"),
    "priorities": ("maddpg", "maddpg+priorities"),
    "ippo": ("ippo", "agilerl ippo"),
}


def measure(contender: str, seconds: float, peer_python: str) -> float:
    """Runs in a process of its own, so that no contender inherits threads or memory."""
    *peer, workload = contender.split()
    script = Path(__file__).with_name("agilerl_workloads.py" if peer else "workloads.py")
    command = [peer_python if peer else sys.executable, str(script), workload, str(seconds)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise click.ClickException(f"{contender} failed:\n{finished.stderr[-2000:]}")
    return json.loads(finished.stdout.splitlines()[-1])["steps_per_second"]


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(list(RATIOS)))
@click.option("--peer-python", default=sys.executable, help="A Python that has AgileRL.")
@click.option("--seconds", default=10.0, help="How long each run is timed.")
@click.option("--repeats", default=3)
def main(rows: tuple[str, ...], peer_python: str, seconds: float, repeats: int) -> None:
    ratios = {row: RATIOS[row] for row in rows or RATIOS}
    rates: dict[str, list[float]] = {name: [] for pair in ratios.values() for name in pair}
    for _ in range(repeats):
        for contender, measured in rates.items():
            measured.append(measure(contender, seconds, peer_python))
            click.echo(f"{contender}: {measured[-1]:,.0f} steps/s")
    for row, pair in ratios.items():
        ours, theirs = (statistics.median(rates[name]) for name in pair)
        click.echo(f"{row}: {ours:,.0f} / {theirs:,.0f} = {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
