"""`SurveyDesign`: the columns that describe how a survey was sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Literal

import numpy as np

from qrci._typing import Array, ColumnLike, MatrixLike
from qrci._validation import check_choice, check_count, format_items
from qrci.errors import InputError

type ReplicateMethod = Literal["brr", "fay", "sdr", "bootstrap", "jackknife"]

_METHODS = ("brr", "fay", "sdr", "bootstrap", "jackknife")
# The names in R's survey and in Stata that have another name here.
_ADVICE_BY_FOREIGN_METHOD = {
    **dict.fromkeys(["acs", "successive-difference"], "method='sdr'"),
    "jk1": "method='jackknife'",
    "jk2": "method='jackknife', scale=1",
    "jkn": "method='jackknife', with each replicate's (n_h - 1) / n_h as scale=",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SurveyDesign:
    """The sampling design of a survey, for a model's ``survey=``.

    Give ``strata``, ``psu`` and ``fpc``, or else ``replicate_weights`` and ``method``. Each column
    is given by its values or, in ``from_formula``, by its name.

    Parameters
    ----------
    weights : str or array_like, optional
        The sampling weights. Replicate weights require them.
    strata : str or array_like, optional
        Each row's stratum.
    psu : str or array_like, optional
        Each row's primary sampling unit. Labels may repeat across strata. By default, each row is
        a unit.
    fpc : str, array_like or float, optional
        For the finite population correction: the number of PSUs in the population of the row's
        stratum or, if no value exceeds 1, the fraction of them that was sampled.
    replicate_weights : list of str, DataFrame or array_like of shape (n, R), optional
        Full weights, and not multipliers of ``weights``. They are not copied.
    method : {"brr", "fay", "sdr", "bootstrap", "jackknife"}, optional
        How the replicates were made: balanced half-samples, Fay's method, successive differences,
        a bootstrap or a jackknife.
    fay_rho : float, optional
        For Fay's method, the multiplier of the half-sample that is down-weighted.
    scale : float or sequence of float, optional
        The factor c in the variance ``sum(c * (b_r - b) ** 2)``, or one for each replicate. By
        default it is 1 / R; ``1 / (R * (1 - fay_rho) ** 2)`` for "fay"; 4 / R for "sdr"; and
        (R - 1) / R for "jackknife".
    df : int, optional
        The design's degrees of freedom, which no interval exceeds; by default, PSUs minus strata,
        or R - 1.

    Examples
    --------
    >>> from qrci import SurveyDesign
    >>> SurveyDesign(weights="w", strata="stratum", psu="psu")
    SurveyDesign(weights='w', strata='stratum', psu='psu')
    """

    weights: ColumnLike | None = None
    strata: ColumnLike | None = None
    psu: ColumnLike | None = None
    fpc: ColumnLike | float | None = None
    replicate_weights: Sequence[str] | MatrixLike | None = None
    method: ReplicateMethod | None = None
    fay_rho: float | None = None
    scale: float | Sequence[float] | Array | None = None
    df: int | None = None

    def __post_init__(self) -> None:
        if self.df is not None:
            check_count(self.df, "df", maximum=2**31)
        if self.replicate_weights is not None:
            self._check_replicate_arguments()
        elif names := self._list_given("method", "fay_rho", "scale"):
            raise InputError(
                f"SurveyDesign got {format_items(names)} without replicate_weights. Pass "
                "replicate_weights= too, or omit them for Rao and Wu's bootstrap."
            )
        elif not self._list_given("weights", "strata", "psu", "fpc"):
            raise InputError("SurveyDesign requires at least one of weights, strata, psu and fpc.")

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in self._list_given()}
        texts = (
            f"{name}={repr(x) if isinstance(x, str | Real) else f'<{type(x).__name__}>'}"
            for name, x in values.items()
        )
        return f"SurveyDesign({', '.join(texts)})"

    def _list_given(self, *names: str) -> list[str]:
        """Return which of the arguments ``names``, or of all arguments, are not None."""
        return [x for x in names or (f.name for f in fields(self)) if getattr(self, x) is not None]

    def _check_replicate_arguments(self) -> None:
        if names := self._list_given("strata", "psu", "fpc"):
            raise InputError(
                f"replicate_weights already contain the design, so omit {format_items(names)}. Or "
                "omit replicate_weights and method, for Rao and Wu's bootstrap."
            )
        if self.weights is None:
            raise InputError("replicate_weights require the full sample's weights. Pass weights=.")
        if isinstance(self.replicate_weights, str):
            raise InputError(
                "replicate_weights takes a list of names or a matrix; got one string. To match a "
                f"pattern, pass data.filter(regex={self.replicate_weights!r})."
            )
        if self.method is None:
            raise InputError(
                "replicate_weights require method=, which the survey's documentation states: "
                f"one of {format_items(_METHODS)}."
            )
        if advice := _ADVICE_BY_FOREIGN_METHOD.get(str(self.method).lower()):
            raise InputError(f"Unknown method {self.method!r}. Write {advice}.")
        check_choice(self.method, "method", _METHODS)
        if self.fay_rho is None:
            if self.method == "fay" and self.scale is None:
                raise InputError(
                    "method='fay' requires the survey's Fay coefficient, such as fay_rho=0.5."
                )
        elif self.method != "fay":
            raise InputError(f"fay_rho requires method='fay'; got method={self.method!r}.")
        elif self.scale is not None:
            raise InputError("fay_rho and scale each set the variance's factor. Pass only one.")
        elif not isinstance(self.fay_rho, Real) or not 0 <= self.fay_rho < 1:
            raise InputError(f"fay_rho must be at least 0 and below 1; got {self.fay_rho!r}.")


def compute_replicate_scales(design: SurveyDesign, R: int) -> Array:
    """Return the factor on the squared deviation of each of R replicates."""
    if design.scale is None:
        totals = {"fay": (1 - (design.fay_rho or 0)) ** -2, "sdr": 4, "jackknife": R - 1}
        return np.full(R, totals.get(str(design.method), 1) / R)
    scales = np.asarray(design.scale)
    if (
        scales.dtype.kind not in "iuf"
        or scales.shape not in ((), (R,))
        or not 0 < scales.min() <= scales.max() < np.inf
    ):
        raise InputError(
            f"scale must be a positive number, or one for each of the {R:,} replicates; got "
            f"{design.scale!r:.60}."
        )
    return np.full(R, scales, dtype=float)
