"""Steps per second beside other libraries, as ratios from alternating runs. See docs/speed.md."""

import statistics
import sys

import click
from contenders import PEERS, measure

# Ours, then those whose fastest it is divided by. Each is a workload, after its library if any.
ROWS = {
    "ippo-jaxmarl": ("ippo", "jaxmarl ippo"),
    "ippo": ("ippo", "agilerl ippo"),
    "maddpg": ("maddpg", "agilerl maddpg"),
    "ippo-mpe2": ("ippo+mpe2+workers", "agilerl ippo", "benchmarl ippo"),
    "maddpg-mpe2": ("maddpg+mpe2+workers", "agilerl maddpg", "benchmarl maddpg"),
    "maddpg-one": ("maddpg+mpe2+one", "agilerl maddpg+one", "benchmarl maddpg+one"),
    "cartpole": ("cartpole", "sb3 cartpole"),
    "priorities": ("maddpg", "maddpg+priorities"),
}


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option(
    "--python",
    "pythons",
    type=(click.Choice(PEERS), click.Path(exists=True, dir_okay=False)),
    multiple=True,
    help="A peer, and the Python that has it.",
)
@click.option("--seconds", default=5.0, help="How long each run is timed.")
@click.option("--repeats", default=3)
def main(
    rows: tuple[str, ...], pythons: tuple[tuple[str, str], ...], seconds: float, repeats: int
) -> None:
    chosen = {row: ROWS[row] for row in rows or ROWS}
    runs: dict[str, list[dict[str, float]]] = {name: [] for row in chosen.values() for name in row}
    for _ in range(repeats):
        for contender, measured in runs.items():
            *peer, workload = contender.split()
            script = f"{peer[0]}_workloads.py" if peer else "workloads.py"
            python = dict(pythons).get("".join(peer), sys.executable)
            measured.append(measure(script, workload, seconds, python))
            click.echo(f"{contender}: {measured[-1]['rate']:,.0f} steps/s")

    def median(contender: str, figure: str = "rate") -> float:
        return statistics.median(run[figure] for run in runs[contender])

    click.echo("\nMedians")
    for name, measured in runs.items():
        line = f"{name}: {median(name):,.0f} steps/s, first update at {median(name, 'start'):.1f} s"
        if "flops" in measured[0]:
            used, limit = median(name, "flops"), median(name, "matrix_flops")
            line += f", {used / 1e9:.0f} of {limit / 1e9:.0f} GFLOP/s ({used / limit:.0%})"
        click.echo(line)
    for row, (ours, *others) in chosen.items():
        fastest = max(others, key=median)
        click.echo(f"{row}: {ours} / {fastest} = {median(ours) / median(fastest):.2f}")


if __name__ == "__main__":
    main()
