"""The functions that a formula can call without importing them: patsy's, and some of R's.

Each class implements patsy's stateful transform protocol, with the training data in one chunk.
``get_state`` returns the fitted parameters as numbers and lists, whose keys are part of the saved
file format. ``set_state`` takes them as keyword arguments, instead of training.
"""

import builtins
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import patsy
import patsy.builtins
lazy from scipy import interpolate

from qrci._data.containers import as_floats
from qrci._typing import Array
from qrci.errors import InputError, PredictionWarning, emit_warning


class _Transform:
    """Adapts ``fit_basis`` and ``evaluate_basis``, on float arrays, to patsy's protocol."""

    fit_basis: Callable[..., None]
    evaluate_basis: Callable[..., Array]

    def memorize_chunk(self, x: Any, *args: Any, **options: Any) -> None:
        self.fit_basis(as_floats(x, "x"), *args, **options)

    def memorize_finish(self) -> None:
        pass

    def transform(self, x: Any, *args: Any, **options: Any) -> Array:
        return self.evaluate_basis(as_floats(x, "x"))


def _check_integer(value: Any, name: str, minimum: int) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}")
    return int(value)


class Center(_Transform):
    """patsy's ``center``: subtracts each column's mean."""

    def memorize_chunk(self, x: Any) -> None:
        """Compute the mean."""
        self.mean = np.asarray(x, dtype=float).mean(axis=0)
        self.scale = np.ones(())

    def transform(self, x: Any, *args: Any, **options: Any) -> Any:
        """Return the centred and scaled columns, in the container type of ``x``."""
        x = x.astype(float) if hasattr(x, "astype") else np.asarray(x, dtype=float)
        return (x - self.mean) / self.scale

    def get_state(self) -> dict[str, Any]:
        """Return the fitted parameters."""
        return {"mean": self.mean.tolist(), "scale": self.scale.tolist()}

    def set_state(self, mean: Any, scale: Any) -> None:
        """Restore the parameters from `get_state`."""
        self.mean, self.scale = np.array(mean, dtype=float), np.array(scale, dtype=float)


class Standardize(Center):
    """patsy's ``standardize`` and ``scale``: also divides by the standard deviation."""

    def memorize_chunk(
        self, x: Any, center: bool = True, rescale: bool = True, ddof: int = 0
    ) -> None:
        """Compute the mean and the standard deviation."""
        x = np.asarray(x, dtype=float)
        self.mean = x.mean(axis=0) if center else np.zeros(())
        self.scale = x.std(axis=0, ddof=ddof) if rescale else np.ones(())


class Poly(_Transform):
    """R's ``poly``: polynomials that are orthonormal on the training data, or ``raw`` powers."""

    def fit_basis(self, x: Array, degree: int = 1, *, raw: bool = False) -> None:
        """Fit the three-term recurrence ``s_k P_k = (x - a_k) P_(k-1) - s_(k-1) P_(k-2)``."""
        if _check_integer(degree, "degree", 1) >= (distinct_count := len(np.unique(x))):
            raise ValueError(
                f"degree={degree} must be less than the number of distinct values, {distinct_count}"
            )
        self.degree, self.raw = degree, raw
        self.constant = len(x) ** -0.5
        self.recurrence: list[tuple[float, float]] = []
        previous = np.zeros(len(x))
        current = np.full(len(x), self.constant)
        s = 0.0
        for _ in range(0 if raw else degree):
            a = float(x @ current**2)
            unnormalized = (x - a) * current - s * previous
            s = float(np.linalg.norm(unnormalized))
            previous = current
            current = unnormalized / s
            self.recurrence.append((a, s))

    def get_state(self) -> dict[str, Any]:
        """Return the fitted parameters."""
        return {
            "degree": int(self.degree),
            "raw": bool(self.raw),
            "first": self.constant,
            "steps": self.recurrence,
        }

    def set_state(
        self, degree: int, raw: bool, first: float, steps: list[tuple[float, float]]
    ) -> None:
        """Restore the parameters from `get_state`."""
        self.degree, self.raw, self.constant, self.recurrence = degree, raw, first, steps

    def evaluate_basis(self, x: Array) -> Array:
        """Return a column for each degree from 1."""
        if self.raw:
            return np.asarray(x[:, None] ** np.arange(1, self.degree + 1))
        P = [np.zeros(len(x)), np.full(len(x), self.constant)]
        previous_s = 0.0
        for a, s in self.recurrence:
            P.append(((x - a) * P[-1] - previous_s * P[-2]) / s)
            previous_s = s
        return np.column_stack(P[2:])


def _warn_if_extrapolating(x: Array, lower: float, upper: float) -> None:
    if row_count := np.count_nonzero((x < lower) | (x > upper)):
        emit_warning(
            f"A spline is extrapolated in {row_count:,} rows, which lie outside its range of "
            f"{lower:g} to {upper:g}.",
            PredictionWarning,
        )


class BSpline(_Transform):
    """patsy's and R's ``bs``. Beyond its bounds, it extrapolates the boundary polynomials."""

    # The number of linear constraints on the B-splines. Each removes one column.
    constraint_count = 0

    def fit_basis(
        self,
        x: Array,
        df: int | None = None,
        knots: Sequence[float] | None = None,
        degree: int = 3,
        include_intercept: bool = False,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
    ) -> None:
        """Build the basis. Without ``knots``, the interior knots are quantiles of ``x``."""
        self.lower = x.min() if lower_bound is None else lower_bound
        self.upper = x.max() if upper_bound is None else upper_bound
        if not -np.inf < self.lower < self.upper < np.inf:
            raise ValueError(
                f"a spline requires finite, distinct bounds; got {self.lower:g} and {self.upper:g}"
            )
        min_df = _check_integer(degree, "degree", 0) + include_intercept - self.constraint_count
        knot_count = 0 if df is None else _check_integer(df, "df", min_df) - min_df
        probabilities = np.arange(1, knot_count + 1) / (knot_count + 1)
        interior = np.quantile(x, probabilities) if knots is None else knots
        interior = np.sort(np.ravel(interior))
        if df is not None and len(interior) != knot_count:
            raise ValueError(f"df={df} requires {knot_count} knots; got {len(interior)}")
        if len(interior) and not self.lower <= interior[0] <= interior[-1] <= self.upper:
            raise ValueError(
                f"knots must lie from {self.lower:g} to {self.upper:g}; got {interior.tolist()}"
            )
        t = np.r_[[self.lower] * (degree + 1), interior, [self.upper] * (degree + 1)]
        combinations = np.eye(len(t) - degree - 1)[:, (not include_intercept) :]
        self.spline = interpolate.BSpline(t, combinations, degree)

    def get_state(self) -> dict[str, Any]:
        """Return the fitted parameters."""
        t, c, k = self.spline.tck
        return {"knots": t.tolist(), "combinations": c.tolist(), "degree": int(k)}

    def set_state(self, knots: list[float], combinations: list[list[float]], degree: int) -> None:
        """Restore the parameters from `get_state`."""
        self.spline = interpolate.BSpline(knots, combinations, degree)
        self.lower, self.upper = knots[0], knots[-1]

    def evaluate_basis(self, x: Array) -> Array:
        """Return the basis."""
        _warn_if_extrapolating(x, self.lower, self.upper)
        return np.asarray(self.spline(x))


class NaturalSpline(BSpline):
    """R's ``ns``: cubic splines with zero curvature at their bounds, and linear beyond them."""

    constraint_count = 2

    def fit_basis(  # type: ignore[override]
        self,
        x: Array,
        df: int | None = None,
        knots: Sequence[float] | None = None,
        include_intercept: bool = False,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
    ) -> None:
        """Keep the combinations of B-splines whose second derivative is zero at both bounds."""
        super().fit_basis(x, df, knots, 3, include_intercept, lower_bound, upper_bound)
        curvature = self.spline([self.lower, self.upper], 2)
        self.spline.c = self.spline.c @ np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]

    def evaluate_basis(self, x: Array) -> Array:
        """Return the basis."""
        _warn_if_extrapolating(x, self.lower, self.upper)
        clipped = x.clip(self.lower, self.upper)
        basis: Array = self.spline(clipped)
        outside = np.flatnonzero(x != clipped)
        basis[outside] += (x - clipped)[outside, None] * self.spline(clipped[outside], 1)
        return basis


class _CubicSplineState:
    """Adds a state to patsy's cubic splines, which is restored through their public arguments."""

    _all_knots: Array
    _constraints: Array | None
    memorize_chunk: Any
    memorize_finish: Any

    def get_state(self) -> dict[str, Any]:
        """Return the fitted parameters."""
        constraints = None if self._constraints is None else self._constraints.tolist()
        return {"knots": self._all_knots.tolist(), "constraints": constraints}

    def set_state(self, knots: list[float], constraints: Any) -> None:
        """Restore the parameters from `get_state`."""
        self.memorize_chunk(np.array(knots), knots=knots[1:-1], constraints=constraints)
        self.memorize_finish()


class CyclicSpline(_CubicSplineState, patsy.cc.__patsy_stateful_transform__):  # type: ignore[misc]
    """patsy's ``cc``."""


class TensorProduct(patsy.te.__patsy_stateful_transform__):  # type: ignore[misc]
    """patsy's ``te``."""

    def get_state(self) -> dict[str, Any]:
        """Return the fitted parameters."""
        return {"constraints": None if self._constraints is None else self._constraints.tolist()}

    def set_state(self, constraints: Any) -> None:
        """Restore the parameters from `get_state`."""
        self.memorize_chunk(constraints=constraints)
        self.memorize_finish()


class CubicRegressionSpline(_CubicSplineState, patsy.cr.__patsy_stateful_transform__):  # type: ignore[misc]
    """patsy's ``cr``, which is linear beyond its bounds. It warns when it extrapolates."""

    def memorize_chunk(self, x: Any, *args: Any, **options: Any) -> None:
        """Record the bounds as well."""
        lower, upper = options.get("lower_bound"), options.get("upper_bound")
        self.bounds = np.min(x) if lower is None else lower, np.max(x) if upper is None else upper
        super().memorize_chunk(x, *args, **options)

    def transform(self, x: Any, *args: Any, **options: Any) -> Any:
        """Return the basis."""
        _warn_if_extrapolating(np.asarray(x), *self.bounds)
        return super().transform(x, *args, **options)


def compute_logit(x: Any, low: Any = 0, high: Any = 1) -> Array:
    """Return ``log((x - low) / (high - x))``. Raise unless x is strictly between the bounds."""
    x, low, high = (np.asarray(values, dtype=float) for values in (x, low, high))
    if not (np.isfinite(high - low) & (low < high)).all():
        raise InputError(f"logit requires finite bounds with low < high; got {low} and {high}.")
    if count := np.count_nonzero((x <= low) | (x >= high)):
        raise InputError(
            f"logit requires values strictly between low={low.min():g} and high={high.max():g}, "
            f"but {count:,} are at or outside those bounds; the values range from "
            f"{np.nanmin(x):g} to {np.nanmax(x):g}. Widen the bounds, as by half a unit."
        )
    return np.asarray(np.log((x - low) / (high - x)))


def is_stateful_transform(function: object) -> bool:
    """Return whether ``function`` implements patsy's stateful transform protocol."""
    return hasattr(function, "__patsy_stateful_transform__")


# The classes that have `get_state` and `set_state`, by their names in a formula.
TRANSFORM_CLASSES: dict[str, type] = {
    "poly": Poly,
    "bs": BSpline,
    "ns": NaturalSpline,
    "cr": CubicRegressionSpline,
    "cc": CyclicSpline,
    "te": TensorProduct,
    "center": Center,
    "standardize": Standardize,
    "scale": Standardize,
}
PATSY_BUILTINS: dict[str, Any] = {
    name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__
}
_NUMPY_NAMES = "exp expm1 log2 log10 log1p sqrt sin cos floor sign pi"
LIBRARY: dict[str, Any] = {
    **vars(builtins),
    **PATSY_BUILTINS,
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    "np": np,
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "logit": compute_logit,
    "ceiling": np.ceil,
    "pmin": lambda x, y: np.minimum(x, y),
    "pmax": lambda x, y: np.maximum(x, y),
    "ifelse": np.where,
    "c": lambda *values: list(values),
    "TRUE": True,
    "FALSE": False,
    "factor": lambda x, levels=None: patsy.builtins.C(x, levels=levels),
    **{name: patsy.stateful_transform(cls) for name, cls in TRANSFORM_CLASSES.items()},
}
# The names that a saved formula may use. Of Python's builtins, only these three are elementwise.
SAFE_NAMES = (LIBRARY.keys() - dir(builtins)) | {"abs", "round", "pow"}
