"""Means with 95% confidence intervals."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_RESAMPLES = 2000
_Z = 1.959964


class Estimate(NamedTuple):
    """A value with its 95% interval, whose ends are NaN if there was only one sample."""

    mean: float
    low: float
    high: float


def mean_estimate(values: np.ndarray) -> Estimate:
    """The mean of the values that are not NaN, with a bootstrap interval."""
    values = values[~np.isnan(values)]
    return _bootstrap(len(values), lambda chosen: values[chosen].mean(axis=-1))


def ratio_estimate(numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
    """One sum over another, such as reward per step, resampling whole pairs."""
    return _bootstrap(
        len(numerators), lambda chosen: numerators[chosen].sum(-1) / denominators[chosen].sum(-1)
    )


def rate_estimate(outcomes: np.ndarray) -> Estimate:
    """The share of ones, with Wilson's interval, which has a width even if all are alike."""
    outcomes = outcomes[~np.isnan(outcomes)]
    count, rate = len(outcomes), float(outcomes.mean())
    center = (count * rate + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * rate * (1 - rate) + _Z**2 / 4) / (count + _Z**2)
    return Estimate(rate, max(min(center - half, rate), 0.0), min(max(center + half, rate), 1.0))


def interquartile_mean(values: np.ndarray) -> Any:
    """The mean over the last axis without its lowest and highest quarters, rounded down."""
    cut = values.shape[-1] // 4
    return np.sort(values, axis=-1)[..., cut : values.shape[-1] - cut].mean(axis=-1)


def interquartile_estimate(values: np.ndarray) -> Estimate:
    """The interquartile mean with a bootstrap interval (Agarwal et al. 2021)."""
    return _bootstrap(len(values), lambda chosen: interquartile_mean(values[chosen]))


def mean_band(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `[run, point]`: the mean over runs, and its bootstrap interval at each point."""
    runs = len(curves)
    weights = np.random.default_rng(0).multinomial(runs, np.full(runs, 1 / runs), _RESAMPLES)
    low, high = np.percentile(weights @ curves / runs, (2.5, 97.5), axis=0)
    return curves.mean(axis=0), low, high


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """At each point, the mean of the last `window` values up to it."""
    sums = np.concatenate([[0.0], np.cumsum(values)])
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(ends - window, 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def final_score(values: np.ndarray) -> float:
    """The mean over the last tenth of a run's epochs, leaving out those that logged NaN."""
    last = values[-math.ceil(len(values) / 10) :]
    last = last[~np.isnan(last)]
    return float(last.mean()) if len(last) else math.nan


def _bootstrap(count: int, statistic: Callable[[np.ndarray], Any]) -> Estimate:
    """The percentile interval of `statistic(indices)`. Its seed is fixed, so a report repeats."""
    value = float(statistic(np.arange(count))) if count else math.nan
    if count < 2:
        return Estimate(value, math.nan, math.nan)
    random = np.random.default_rng(0)
    # In parts, so that many episodes need little memory.
    parts = [statistic(random.integers(count, size=(50, count))) for _ in range(_RESAMPLES // 50)]
    return Estimate(value, *np.percentile(parts, (2.5, 97.5)).tolist())
