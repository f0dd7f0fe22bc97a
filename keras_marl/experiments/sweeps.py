"""Running the trials of a sweep, each into an ordinary run folder, and ranking them."""

import gc
import math
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_marl.analysis.statistics import final_score
from keras_marl.callbacks import monitors
from keras_marl.experiments import training
from keras_marl.experiments.runs import Run, is_run, write_record
from keras_marl.experiments.trials import Trial
from keras_marl.saving import atomic, tables

SUMMARY = "sweep.csv"


class Interrupted(Exception):
    """The sweep was stopped by the signal that is its argument."""


class Sweep:
    """Trials in one folder. Those that have ended are skipped, and the unfinished go on.

    Attributes:
        errors: By trial, what kept it from finishing. The others run all the same.
    """

    def __init__(self, folder: Any, trials: Sequence[Trial], say: Callable[[str], Any]) -> None:
        self.folder, self.trials, self.say = atomic.folder("out", folder), list(trials), say
        self.errors: dict[str, Exception] = {}
        if is_run(self.folder):
            raise ValueError(f"'{folder}' holds a run. Choose another folder for the sweep.")

    def pending(self) -> list[Trial]:
        return [trial for trial in self.trials if not self._has_ended(trial)]

    def run(self, verbose: str | int) -> None:
        pending = self.pending()
        for number, trial in enumerate(pending, 1):
            self.say(f"Trial {number} of {len(pending)}: {trial.name}")
            try:
                run = run_trial(self.folder, trial, verbose=verbose)
            except Exception as error:
                self.note_error(trial, error)
                continue
            if run.record["state"] == "interrupted":
                raise Interrupted(signal.Signals[run.record["reason"]])

    def note_error(self, trial: Trial, error: Exception) -> None:
        self.errors[trial.name] = error
        self.say(f"The trial {trial.name} failed: {error}")

    def summarize(self) -> list[dict[str, Any]]:
        """Writes a row for each trial. Returns one for each setting, the best first."""
        rows, groups = [], dict[str, list[dict[str, Any]]]()
        for trial in self.trials:
            row = {"trial": trial.name, **trial.varied, "seed": trial.settings["seed"]}
            row |= {"state": "failed" if trial.name in self.errors else "unfinished", "score": None}
            if self._has_ended(trial):
                run = Run(self.folder / trial.name)
                row |= {"state": run.record["state"], "score": score(run)}
                setting = ", ".join(f"{name}={value}" for name, value in trial.varied.items())
                groups.setdefault(setting, []).append(row)
            rows.append(row)
        if groups:
            tables.write_table(self.folder / SUMMARY, rows)
        ranking: list[dict[str, Any]] = [
            {
                "setting": setting,
                "scores": [row["score"] for row in own],
                "stopped": sum(row["state"] == "stopped" for row in own),
            }
            for setting, own in groups.items()
        ]
        better = sign(self.trials[0])
        return sorted(ranking, key=lambda x: -or_worst(better * float(np.mean(x["scores"]))))

    def _has_ended(self, trial: Trial) -> bool:
        path = self.folder / trial.name
        record = Run(path).record if is_run(path) else {}
        return record.get("trial") == trial.settings and record["state"] in ("finished", "stopped")


def run_trial(folder: Path, trial: Trial, **options: Any) -> Run:
    gc.collect()  # the trainer of the trial before, and its replay
    run = training.train_until_signal(trial.settings, folder / trial.name, resume=True, **options)
    write_record(run, trial=trial.settings)
    return run


def score(run: Run) -> float:
    """The mean of the monitored log over the last tenth of the epochs so far."""
    return final_score(run.metrics().get(run.settings["monitor"], np.zeros(0)))


def sign(trial: Trial) -> int:
    """1 if a higher score is better, else -1."""
    return monitors.sign(trial.settings.get("monitor", "return"))


def or_worst(merit: float) -> float:
    return -math.inf if math.isnan(merit) else merit
