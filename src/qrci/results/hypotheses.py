"""Parsing a hypothesis into matrices, and the result of a test."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from qrci._data.design_spec import DesignSpec
from qrci._formula.constraints import format_constraint
from qrci._formula.parser import parse_equations
from qrci._summary import format_number
from qrci._typing import Array
from qrci.errors import InputError


@dataclass(frozen=True, repr=False, eq=False)
class HypothesisTest:
    """The result of a test.

    Attributes
    ----------
    name : str
        The test, and the method behind it.
    statistic, pvalue : float
        The p-value is the statistic's upper tail probability, unless there is a ``strongest_term``.
    df : tuple or float
        The two degrees of freedom of an F statistic, or the one of a chi-square. They may be
        fractional.
    statistic_name : str
        What the statistic is, and how it was matched to its distribution.
    by_term : DataFrame or None
        For a test across taus, the same test of each term alone.
    strongest_term : str or None
        For a bootstrap's test of several terms across taus, the one with the smallest p-value.
        ``statistic`` and ``df`` are its own, and ``pvalue`` is its own with Sidak's adjustment.
    notes : tuple of str
        Which taus were left out, and why.
    """

    name: str
    statistic: float
    pvalue: float
    df: tuple[float, float] | float
    statistic_name: str
    by_term: pd.DataFrame | None = None
    strongest_term: Any = None
    notes: tuple[str, ...] = ()

    @property
    def fvalue(self) -> float:
        """Statsmodels' name for an F statistic. A chi-square is given over its ``df``."""
        return self.statistic if isinstance(self.df, tuple) else float(self.statistic / self.df)

    def __repr__(self) -> str:
        kind, df = ("F", self.df) if isinstance(self.df, tuple) else ("chi2", [self.df])
        dfs = ", ".join(map(_format_df, df))
        statistic = f"{kind}({dfs}) = {format_number(self.statistic, 6)}"
        lines = [f"{self.name}: {statistic}, {_format_pvalue(self.pvalue)}"]
        if self.by_term is not None and self.strongest_term is not None:
            unadjusted = _format_pvalue(self.by_term["pvalue"].min())
            lines = [
                f"{self.name}: {_format_pvalue(self.pvalue)}, by Sidak's adjustment of the "
                f"smallest of {len(self.by_term)} p-values",
                f"Strongest term, {self.strongest_term}: {statistic}, unadjusted {unadjusted}",
            ]
        lines.append(f"Statistic: {self.statistic_name}")
        if self.by_term is not None:
            formatters = {
                "statistic": partial(format_number, digits=6),
                "pvalue": lambda pvalue: _format_pvalue(pvalue).removeprefix("p ").lstrip("= "),
                "df_num": _format_df,
                "df_denom": _format_df,
            }
            lines.append(self.by_term.to_string(formatters=formatters, max_rows=60))
        return "\n".join([*lines, *self.notes])


def _format_df(df: float) -> str:
    return f"{round(df, 2):.12g}"


def _format_pvalue(pvalue: float) -> str:
    """Format a p-value, never as the 0 to which it underflows."""
    return "p < 1e-300" if pvalue < 1e-300 else f"p = {pvalue:.4g}"


def read_hypothesis(spec: DesignSpec, hypothesis: Any) -> tuple[Array, Array, pd.Index]:
    """Return L and q of ``L @ coef = q``, and a label for each row."""
    names = spec.names
    parts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    if not isinstance(parts, list | tuple | pd.Index) or not all(isinstance(p, str) for p in parts):
        L, q = parse_equations(hypothesis, names)
    elif not len(parts):
        raise InputError("State at least one hypothesis.")
    else:
        blocks = []
        for part in parts:
            try:
                columns = spec.find_columns(part)
                blocks.append((np.eye(len(names))[columns], np.zeros(len(columns))))
            except InputError:
                blocks.append(parse_equations(part, names))
        L, q = map(np.concatenate, zip(*blocks, strict=True))
    if not np.isfinite(L).all() or not np.isfinite(q).all():
        raise InputError("A hypothesis must hold finite numbers.")
    if not L.any(axis=1).all():
        raise InputError("Each hypothesis must involve at least one coefficient.")
    return (
        L,
        q,
        pd.Index(
            [format_constraint(row, "=", value, names) for row, value in zip(L, q, strict=True)]
        ),
    )
