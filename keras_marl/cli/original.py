"""The flags of the original MADDPG and R-MADDPG scripts, on `keras-marl train`."""

import sys
from pathlib import Path
from typing import Any

import click

from keras_marl.cli import options
from keras_marl.experiments import defaults

Flags = dict[str, Any]

_SWITCH: Any = {"is_flag": True, "default": None}
_ANALYSES = options.Word("all", "time", "pos", "argmax", "video")
_FLAGS: dict[str, tuple[str, Any]] = {
    "--scenario": ("The env, as in simple_tag.", {}),
    "--num-episodes": ("Episodes to train; with --restore, further ones.", {"type": int}),
    "--max-episode-len": ("Steps in an episode.", {"type": int}),
    "--num-adversaries": (
        "How many of the first agents take --adv-policy.",
        {"type": click.IntRange(0)},
    ),
    "--good-policy": ("The algorithm of the other agents.", {}),
    "--adv-policy": ("The algorithm of the adversaries.", {}),
    "--lr": ("The learning rate.", {"type": float}),
    "--gamma": ("The discount.", {"type": float}),
    "--batch-size": ("Steps in a batch.", {"type": int}),
    "--num-units": ("Units in each of two hidden layers.", {"type": int}),
    "--exp-name": ("Names the CSV files, and the folder if none is given.", {}),
    "--save-dir": ("The run's folder.", {}),
    "--save-rate": ("Episodes between saves, and between points of the curves.", {"type": int}),
    "--load-dir": ("The run to load; by default --save-dir.", {}),
    "--restore": ("Train on from that run, finished or not.", _SWITCH),
    "--display": ("Do not train: make a GIF of that run, and open it.", _SWITCH),
    "--benchmark": ("Do not train: write that run's rewards and metrics, step by step.", _SWITCH),
    "--benchmark-iters": ("Steps to benchmark. [default: 100000]", {"type": int}),
    "--benchmark-dir": ("By default benchmark_files in the run's folder.", {}),
    "--plots-dir": ("For the curves as CSV; by default learning_curves there.", {}),
    "--actor-lstm": ("Actors with an LSTM.", _SWITCH),
    "--critic-lstm": ("Critics with an LSTM.", _SWITCH),
    "--sync-sampling/--no-sync-sampling": (
        "All agents train on the same batch (the default).",
        {"default": None},
    ),
    "--tracking": ("Track, step by step every --save-rate episodes.", _SWITCH),
    "--analysis": (
        "Do not train: analyze that run.",
        {"type": _ANALYSES, "is_flag": False, "flag_value": "all"},
    ),
}

NAMES = [flag.split("/")[0][2:].replace("-", "_") for flag in _FLAGS]
flags = options.together(
    *(click.option(f, help=text, **more) for f, (text, more) in _FLAGS.items())
)


def use_a_model(flags: Flags, settings: dict[str, Any]) -> bool:
    """Displays, benchmarks or analyzes in place of training, if asked; tells whether it was."""
    from keras_marl import experiments
    from keras_marl.experiments import original

    if "benchmark" not in flags and flags.keys() & {"benchmark_iters", "benchmark_dir"}:
        raise click.UsageError("--benchmark-iters and --benchmark-dir need --benchmark.")
    if not flags.keys() & {"display", "benchmark", "analysis"}:
        return False
    run, env = _run_to_load(flags, settings), _env(flags, settings)
    changes: Flags = {"env": env, "max_episode_length": flags.get("max_episode_len")}
    written = []
    if "benchmark" in flags:
        folder = Path(flags.get("benchmark_dir") or run.path / "benchmark_files")
        steps = flags.get("benchmark_iters", 100_000)
        written.append(original.benchmark(run, steps, folder, _name(flags, run), **changes))
    if flags.get("analysis") not in (None, "video"):
        written += experiments.analyze(run, **changes)
    if "display" in flags or flags.get("analysis") == "video":
        written.append(experiments.play(run, **changes))
        if "display" in flags and sys.stdout.isatty():
            click.launch(str(written[-1]))
    for path in written:
        click.echo(f"Wrote {path}")
    return True


def read_settings(flags: Flags, settings: dict[str, Any], resuming: bool) -> tuple[Any, bool]:
    """The settings with the flags, and whether they are to go on in an existing folder."""
    from keras_marl.experiments import original
    from keras_marl.experiments.runs import progress
    from keras_marl.experiments.settings import merge, unit_of

    if "load_dir" in flags and "restore" not in flags:
        raise click.UsageError("--load-dir needs --restore, --display, --benchmark or --analysis.")
    out = _folder(flags, settings)
    if "restore" not in flags:
        changed = merge(settings, original.translate(flags, settings))
        return changed | ({"out": str(out)} if out else {}), resuming
    run = _run_to_load(flags, settings)
    base = merge(run.settings, settings)
    changed = merge(base, original.translate(flags, base))
    if out and out.resolve() != run.path.resolve():
        return changed | {"out": str(out), "start_from": str(run.path)}, resuming
    unit = unit_of(run.settings)
    lengthened = "num_episodes" in flags or unit in settings
    if unit in changed and (lengthened or run.record["state"] in ("finished", "stopped")):
        changed[unit] += progress(run)
    return changed | {"out": str(run.path)}, True


def write_curves(flags: Flags, run: Any) -> None:
    from keras_marl.experiments import original

    folder = Path(flags.get("plots_dir") or run.path / "learning_curves")
    paths = original.write_curves(run, folder, _name(flags, run))
    click.echo(f"Curves   {paths[0]}, {paths[1].name}")


def _name(flags: Flags, run: Any) -> str:
    return flags.get("exp_name") or run.path.resolve().name


def _env(flags: Flags, settings: dict[str, Any]) -> str | None:
    from keras_marl.experiments import original

    return original.read_scenario(flags["scenario"]) if "scenario" in flags else settings.get("env")


def _folder(flags: Flags, settings: dict[str, Any]) -> Path | None:
    from keras_marl.saving import tables

    named = {Path(x).expanduser() for x in (flags.get("save_dir"), settings.get("out")) if x}
    if len(named) > 1:
        raise click.UsageError("--save-dir and --out name different folders. Give one.")
    if not named and flags.get("exp_name"):
        return Path(defaults.DEFAULT_FOLDER, tables.file_name(flags["exp_name"]))
    return next(iter(named), None)


def _run_to_load(flags: Flags, settings: dict[str, Any]) -> Any:
    """The scripts had one default folder, so with none named it is the env's latest run."""
    from keras_marl.experiments.runs import RECORD, Run

    if folder := flags.get("load_dir") or _folder(flags, settings):
        return Run(folder)
    records = sorted(
        Path(defaults.DEFAULT_FOLDER).glob(f"*/{RECORD}"), key=lambda x: x.stat().st_mtime
    )
    for run in (Run(record.parent) for record in reversed(records)):
        if _env(flags, settings) in (None, run.settings["env"]):
            return run
    raise click.UsageError("There is no such run to load. Name its folder with --load-dir.")
