"""Argument validation, size limits, and the formatting of error messages."""

import difflib
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import wraps
from numbers import Integral, Real
from typing import Any

import numpy as np

from qrci.errors import InputError, SizeLimitError, emit_warning

MAX_COLUMNS = 5_000
MAX_PENALIZED_COLUMNS = 2_000_000
MAX_CELLS = 1_000_000_000
MAX_DRAWS = 1_000_000
MAX_TAUS = 10_000
# A fit at a tau closer than this to 0 or 1 may not be exact.
_MIN_TAIL_PROBABILITY = 1e-7
# Usual confidence levels start at 80%, so an alpha this large is probably a confidence level.
_MIN_CONFIDENCE_LEVEL = 0.8
# The nine deciles are listed in full in a message.
_MAX_LISTED_TAUS = 9

_CLUSTER_ADVICE = "For clustered standard errors, pass groups= to the model."
_COVARIANCE_ADVICE = (
    "Choose the method with se=; the default, 'boot', is robust to heteroscedasticity. For "
    "clusters, pass groups= to the model, and for serial dependence, pass time=."
)
_WEIGHT_ADVICE = "Pass weights= or freq_weights= to the model."
# Other libraries' keyword arguments, and the replacement for each.
_ADVICE_BY_KEYWORD = {
    **dict.fromkeys(["cluster", "clusters", "cluster_entity"], _CLUSTER_ADVICE),
    **dict.fromkeys(["vcov", "vce", "cov_type", "cov_kwds", "robust"], _COVARIANCE_ADVICE),
    **dict.fromkeys(["sample_weight", "var_weights"], _WEIGHT_ADVICE),
    **dict.fromkeys(["quantile", "quantiles", "taus"], "Pass the quantile levels to fit as tau=."),
    **dict.fromkeys(["max_iter", "p_tol"], "Omit it: the solver returns an exact optimum."),
    "subset": "Pass the boolean mask to the model as subpopulation=.",
}


def reject_foreign_keywords(keywords: Iterable[str]) -> None:
    """Raise TypeError for another library's keyword argument, and name its replacement."""
    for keyword in keywords:
        if keyword in _ADVICE_BY_KEYWORD:
            raise TypeError(
                f"Unexpected keyword argument {keyword!r}. {_ADVICE_BY_KEYWORD[keyword]}"
            )


def check_keywords[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Decorate a function with `reject_foreign_keywords`, keeping its signature."""

    @wraps(function)
    def call_checked(*args: P.args, **kwargs: P.kwargs) -> Result:
        reject_foreign_keywords(kwargs)
        return function(*args, **kwargs)

    return call_checked


def format_taus(taus: Sequence[str]) -> str:
    """Join the formatted ``taus`` of a message, with only the ends of a long list."""
    return ", ".join(taus if len(taus) <= _MAX_LISTED_TAUS else [*taus[:2], "...", taus[-1]])


def check_fraction(value: object, name: str) -> float:
    """Return ``value`` as a float, and raise unless it is strictly between 0 and 1."""
    if not isinstance(value, (float, Real)) or not 0 < float(value) < 1:
        hint = ""
        if isinstance(value, Real) and 1 < float(value) < 100:
            hint = f" For {value}%, write {float(value) / 100:g}."
        raise _make_fraction_error(value, name, hint)
    return float(value)


def _make_fraction_error(value: object, name: str, hint: str) -> InputError:
    return InputError(f"{name} must be a number strictly between 0 and 1; got {value!r}.{hint}")


def check_alpha(alpha: object, *, interval: bool = True) -> float:
    """Return a significance level. For an ``interval``, warn if it resembles a confidence level."""
    if isinstance(alpha, Real) and 1 < (percent := float(alpha)) < 100:
        tail_percent = min(percent, 100 - percent)
        hint = f" For {100 - tail_percent:g}% confidence, write {tail_percent / 100:g}."
        raise _make_fraction_error(alpha, "alpha", hint)
    alpha = check_fraction(alpha, "alpha")
    if interval and alpha >= _MIN_CONFIDENCE_LEVEL:
        emit_warning(
            f"alpha={alpha:g} gives a {100 * (1 - alpha):g}% interval. For {100 * alpha:g}%, write "
            f"{1 - alpha:g}."
        )
    return alpha


def check_taus(tau: Any) -> list[float]:
    """Return the quantile levels as a list, without the rounding error of ``np.arange``."""
    values = [tau] if np.isscalar(tau) or tau is None else np.atleast_1d(tau).tolist()
    check_size(len(values), MAX_TAUS, "quantile levels")
    taus = []
    for value in values:
        level = check_fraction(value, "tau")
        if min(level, 1 - level) < _MIN_TAIL_PROBABILITY:
            raise InputError(f"tau must be at least 1e-7 from both 0 and 1; got {value!r}.")
        rounded = round(level, 12)
        taus.append(rounded if abs(rounded - level) < 1e-14 * level else level)
    if not taus or len(set(taus)) < len(taus):
        raise InputError(f"tau must contain at least 1 level and no duplicates; got {taus}.")
    return taus


def check_count(value: object, name: str, minimum: int = 1, maximum: int = MAX_DRAWS) -> int:
    """Return ``value`` as an int. Raise unless it is an integer from ``minimum`` to ``maximum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
    if int(value) > maximum:
        raise SizeLimitError(f"{name}={value:,} exceeds the limit of {maximum:,}.")
    return int(value)


def check_size(size: int, limit: int, quantity: str, advice: str = "") -> None:
    """Raise if ``size`` exceeds ``limit``. Call it before allocating the memory."""
    if size > limit:
        raise SizeLimitError(f"{size:,} {quantity} exceed the limit of {limit:,}. {advice}".strip())


def check_choice(value: object, name: str, choices: Collection[object]) -> None:
    """Raise unless ``value`` is one of ``choices``."""
    if value not in list(choices):
        raise InputError(f"Unknown {name} {value!r}.{suggest_choices(value, choices)}")


def suggest_choices(value: object, choices: Collection[object]) -> str:
    """Return sentences that name the closest match to ``value``, if any, and list ``choices``."""
    choice_by_key = {str(choice).strip().lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(value).strip().lower(), choice_by_key, n=1)
    suggestion = f" Did you mean {choice_by_key[matches[0]]!r}?" if matches else ""
    return f"{suggestion} Choose from {format_items(choices, 12)}."


def format_items(items: Collection[object], max_items: int = 8) -> str:
    """Return the reprs of the first ``max_items`` items, and the count of the others."""
    quoted = ", ".join(repr(item) for item in list(items)[:max_items])
    return quoted + (f" and {len(items) - max_items:,} more" if len(items) > max_items else "")
