"""A Gaussian process over candidates: what an untried one may take, and how sure that is."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtr
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from threadpoolctl import ThreadpoolController

from cubek.autotune.search.knobs import Floats, Indices

_SMOOTHNESS = 1.5  # kernels' times have cliffs
_REFIT_GROWTH = 1.2  # fitting costs far more than predicting, and one more trial changes little
_FIT_STEPS = 15
_LEAST_SPREAD = 0.02  # of log times: below this they differ by noise
_NOISE = 0.005  # expected, as a share of their variance

_libraries = ThreadpoolController()
_one_at_a_time = threading.Lock()


@contextmanager
def _quietly() -> Iterator[None]:
    """On one thread: idle BLAS threads spin, and would disturb the timing that comes next."""
    with (
        _one_at_a_time,
        _libraries.limit(limits=1, user_api="blas"),
        config_context(assume_finite=True, skip_parameter_validation=True),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        yield


class Surrogate:
    """Columns with one number in `scales` share a length scale."""

    def __init__(self, scales: Indices) -> None:
        # The settings are logarithms: of the variance, of each length scale, and of the noise.
        count = int(scales.max()) + 1
        self._ties = np.array([0, *(scales + 1), count + 1])
        self._usual = np.array([0.0] * (count + 1) + [math.log(_NOISE)])
        self._doubt = np.array([1.0] * (count + 1) + [1.5])
        self._settings = self._usual
        self._refit_at = 0.0

    def fit(self, points: Floats, values: Floats, seen: int) -> None:
        """`seen` counts all the trials so far, of which these may be a part."""
        self._centre, self._spread = values.mean(), max(values.std(), _LEAST_SPREAD)
        refit = seen >= self._refit_at
        self._refit_at = seen * _REFIT_GROWTH if refit else self._refit_at
        self._condition(points, (values - self._centre) / self._spread, refit)

    def expect(self, point: Floats) -> None:
        """Take a trial under way to end as predicted, so that the next one looks elsewhere."""
        with _quietly():
            guess = self._process.predict(point)
        known = self._process
        self._condition(np.vstack([known.X_train_, point]), np.append(known.y_train_, guess), False)

    def predict(self, points: Floats) -> tuple[Floats, Floats]:
        """Means and standard deviations, without the noise of a measurement."""
        with _quietly():
            mean, deviation = self._process.predict(points, return_std=True)
        variance = np.maximum(deviation**2 - math.exp(self._settings[-1]), 1e-9)
        return mean * self._spread + self._centre, np.sqrt(variance) * self._spread

    def improvements(self, points: Floats, targets: Floats) -> Floats:
        """By how much each is expected to come in under its target."""
        mean, deviation = self.predict(points)
        lead = (targets - mean) / deviation
        density = np.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi)
        return np.asarray(deviation * (lead * ndtr(lead) + density))

    def _condition(self, points: Floats, values: Floats, refit: bool) -> None:
        variance, *lengths, noise = np.exp(self._settings[self._ties])
        kernel = ConstantKernel(variance) * Matern(lengths, nu=_SMOOTHNESS) + WhiteKernel(noise)
        process = GaussianProcessRegressor(kernel, optimizer=self._optimize if refit else None)
        with _quietly():
            self._process = process.fit(points, values)

    def _optimize(
        self, loss: Callable[[Floats], tuple[float, Floats]], start: Floats, bounds: Any
    ) -> tuple[Floats, float]:
        """The likeliest settings, held near the usual ones: a dozen trials cannot fix them."""

        def penalized(settings: Floats) -> tuple[float, Floats]:
            value, slope = loss(settings[self._ties])
            stray = (settings - self._usual) / self._doubt
            return value + stray @ stray / 2, np.bincount(self._ties, slope) + stray / self._doubt

        found = minimize(
            penalized,
            self._settings,
            jac=True,
            method="L-BFGS-B",
            bounds=[(usual - 4, usual + 4) for usual in self._usual],
            options={"maxiter": _FIT_STEPS},
        )
        self._settings = found.x
        return found.x[self._ties], found.fun
