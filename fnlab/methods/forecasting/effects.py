"""The effects of covariates that are known in advance, by a regression that series share.

Series `i` has the effects `shared @ traits[i] + own[i]`, where its traits are 1 and its static
covariates. The data chooses how large each part may be, so a series with few promotions borrows
the effect from series like it, and a covariate that does nothing gets none.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

ITERATIONS = 12
MIN_VARIANCE = 1e-10


class Evidence(NamedTuple):
    """One series' least-squares problem, divided by the variance of its noise."""

    gram: np.ndarray  # [covariates, covariates]
    cross: np.ndarray  # [covariates]
    log_likelihood: float


class Prior(NamedTuple):
    """What all series together say about the effects of any one."""

    shared: np.ndarray  # [covariates, traits]
    variance: np.ndarray  # [covariates], of a series' own part.


def measure(values: np.ndarray, covariates: np.ndarray, season: int) -> Evidence:
    """Regress a series on `[steps, count]` covariates, after both lose their level and season."""
    seen, count = np.isfinite(values), covariates.shape[1]
    if seen.sum() < 8:
        return Evidence(np.zeros((count, count)), np.zeros(count), 0.0)
    table = np.column_stack([values, covariates])[seen]
    table -= ndimage.uniform_filter1d(table, max(4 * season, 24) | 1, axis=0)
    if len(table) >= 3 * season:
        phases = np.flatnonzero(seen) % season
        sums = np.stack([np.bincount(phases, column) for column in table.T], 1)
        table -= sums[phases] / np.bincount(phases)[phases, None]
    y, x = table[:, 0], table[:, 1:]
    gram, cross = x.T @ x, x.T @ y
    solution, _, rank, _ = np.linalg.lstsq(gram + 1e-9 * np.eye(count), cross)
    errors = y - x @ solution if 2 * rank < len(y) else y
    variance = errors @ errors / max(len(y) / 2, len(y) - rank) + 1e-8
    # Errors that persist are fewer independent observations.
    persistence = np.clip(errors[1:] @ errors[:-1] / (len(y) * variance), 0, 0.8)
    noise = variance * (1 + persistence) / (1 - persistence)
    return Evidence(gram / noise, cross / noise, -len(y) * float(np.log(variance)) / 2)


def fit_prior(evidence: Sequence[Evidence], traits: np.ndarray) -> Prior:
    """Fit the shared effects, and the variances of all parts by maximum marginal likelihood.

    References:
        MacKay, "Bayesian Interpolation", 1992, for the update of the variances.
    """
    count, width = len(evidence[0].cross), traits.shape[1]
    own_variance, shared_variance = np.full(count, 0.01), np.full(count * width, 0.1)
    pairs = (traits[:, :, None] * traits[:, None]).reshape(len(traits), -1)
    for _ in range(ITERATIONS):
        gram, cross = _without_own_part(evidence, own_variance)
        blocks = np.tensordot(gram, pairs, (0, 0)).reshape(count, count, width, width)
        system = blocks.transpose(0, 2, 1, 3).reshape(count * width, -1)
        covariance = np.linalg.inv(system + np.diag(1 / shared_variance))
        shared = (covariance @ (cross.T @ traits).ravel()).reshape(count, width)
        own = own_variance * (cross - np.matvec(gram, traits @ shared.T))
        determined = own_variance * np.einsum("nii->i", gram)
        own_variance = _updated(own_variance, np.square(own).sum(0), determined)
        determined = 1 - covariance.diagonal() / shared_variance
        shared_variance = _updated(shared_variance, np.square(shared).ravel(), determined)
    return Prior(shared, own_variance)


def effects(evidence: Sequence[Evidence], traits: np.ndarray, prior: Prior) -> np.ndarray:
    """The most probable effects of each series, `[series, covariates]`."""
    gram, cross = _without_own_part(evidence, prior.variance)
    expected = traits @ prior.shared.T
    return expected + prior.variance * (cross - np.matvec(gram, expected))


def _without_own_part(
    evidence: Sequence[Evidence], variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What each series says about the shared part, once its own part is integrated out."""
    gram, cross = np.stack([e.gram for e in evidence]), np.stack([e.cross for e in evidence])
    damping = np.linalg.inv(np.eye(len(variance)) + gram * variance)
    return damping @ gram, np.matvec(damping, cross)


def _updated(variance: np.ndarray, squares: np.ndarray, determined: np.ndarray) -> np.ndarray:
    """A variance that the data says nothing about stays as it is."""
    estimate = squares / determined.clip(1e-12)
    return np.where(determined > 1e-9, estimate, variance).clip(MIN_VARIANCE, 100)
