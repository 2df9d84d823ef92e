"""Error message advice for formulas in the syntax of R, Stata and other Python libraries."""

import re

_LAG_ADVICE = (
    "Compute the lag as a column first: sort by time, then use .shift() for one series, or "
    "data.groupby('unit')['{0}'].shift() for a panel."
)
_SMOOTHER_ADVICE = (
    "For a penalised smooth, use qrci.AdditiveQuantReg with the term s(x). For a regression "
    "spline, write ns(x, df=4)."
)
_INSTRUMENT_ADVICE = (
    "There is no instrumental-variable estimator, so a formula has one ~. For the reduced form, "
    "write the instrument as an ordinary term."
)
_RANDOM_EFFECT_ADVICE = (
    "This model has no random effects: qrci.AdditiveQuantReg fits random intercepts. To account "
    "for one in the standard errors, pass groups="
)
_POWER_ADVICE = "For a power, write I(x**2). For interactions up to an order, write (a + b)**2."

_ADVICE_BY_FUNCTION = {
    "offset": (
        "Subtract the offset from the response, as in I(y - z) ~ x, and add it back later. For a "
        "count with offset(log(t)), pass exposure='t' to CountQuantReg."
    ),
    "qlogis": "Write logit(y), or logit(y, low, high) for bounds other than 0 and 1.",
    "relevel": "For another reference level, write C(g, Treatment('level')).",
    "ordered": "For polynomial contrasts, write C(g, Poly).",
    "interaction": "For an interaction, write a:b.",
    "cut": "Compute the bins as a column first, with pd.cut.",
    "Surv": (
        "For Surv(time, died) ~ x, write CensoredQuantReg.from_formula('log(time) ~ x', data, "
        "event='died')."
    ),
    "cbind": "A model has one response. Fit a separate model for each.",
    "cluster": "For clustered standard errors, pass groups='g' to from_formula.",
    "strata": "For a fit in each stratum, pass by='g' to from_formula.",
    "i": "For dummies, write C(g).",
    **dict.fromkeys(["lag", "lead", "diff", "l", "L"], _LAG_ADVICE.format("y")),
    **dict.fromkeys(["s", "qss", "lo", "rcs", "pspline"], _SMOOTHER_ADVICE),
}
# Patterns in a formula that cannot be parsed. The first that matches applies.
_ADVICE_BY_PATTERN = {
    r"\[[^\[\]]*[\w)]\s*~|\|[^|]*[\w)]\s*~": _INSTRUMENT_ADVICE,
    r"\bqss\(": _SMOOTHER_ADVICE,
    r"\|\s*\|": f"{_RANDOM_EFFECT_ADVICE}'g'.",
    r"\^": _POWER_ADVICE,
    r"as\.": "For as.factor, write factor.",
    r"\w##?\w": "For Stata's a#b, write a:b. For a##b, write a*b. For i.g, write C(g).",
    r"%\s*in\s*%": "For b nested in a, write a/b. To test membership, write g.isin([...]).",
    r"""\b[fFtT][rR]?['"]""": "An f-string cannot contain an unmatched bracket. Use str.format.",
    "": "Arithmetic goes inside I(...), and a column name that is not a Python identifier goes in "
    'Q("..."). "." for all other columns is not supported.',
}
# Stata's operators, which precede a variable and a dot.
_ADVICE_BY_STATA_PREFIX = {
    r"i": "For dummies, write C({0}).",
    r"i?b\d+": "For dummies with that reference level, write C({0}, Treatment({1})).",
    r"c": "For a continuous variable, write {0}.",
    r"[LFDSlfd]\d*": _LAG_ADVICE,
}


def get_function_advice(name: str) -> str | None:
    """Return the replacement for an undefined function that a formula calls, if one is known."""
    return _ADVICE_BY_FUNCTION.get(name)


def get_syntax_advice(formula: str) -> str:
    """Return the most likely correction for a formula that cannot be parsed."""
    return next(
        advice for pattern, advice in _ADVICE_BY_PATTERN.items() if re.search(pattern, formula)
    )


def get_name_advice(name: str, code: str, columns: set[object]) -> str | None:
    """Return the correction for a ``name`` in ``code`` that is not one of ``columns``, if known."""
    if name in ("EntityEffects", "TimeEffects", "FixedEffects"):
        return "For fixed effects, end the formula with | unit + period."
    if (match := re.search(rf"\b{re.escape(name)}\.(\w+)", code)) and match[1] in columns:
        for pattern, advice in _ADVICE_BY_STATA_PREFIX.items():
            if re.fullmatch(pattern, name):
                return f"{match[0]} is Stata's syntax. {advice.format(match[1], name.lstrip('ib'))}"
    return None


def get_undefined_term_advice(code: str) -> str:
    """Return the correction for a term that is NaN or infinite in some rows."""
    is_lag = re.search(r"\.(shift|diff|pct_change)\(", code)
    return _LAG_ADVICE.format("y") if is_lag else "Correct or drop those rows."


def get_random_effect_advice(slope: str, group: str) -> str:
    """Return the alternatives to lme4's ``(slope | group)``."""
    slope_advice = "" if slope == "1" else f" For per-level slopes, write + C({group}):{slope}."
    return (
        f"{_RANDOM_EFFECT_ADVICE}{group!r}. For a fixed effect of each level, write "
        f"+ C({group}), or end the formula with | {group}.{slope_advice}"
    )
