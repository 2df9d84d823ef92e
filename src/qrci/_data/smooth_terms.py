"""`SmoothTerm`: the columns, penalties and constraints of one smooth function in a design."""

from collections.abc import Sequence
from typing import NamedTuple

from qrci._data.absorbed import AbsorbedFactor
from qrci._typing import Array


class SmoothTerm(NamedTuple):
    """One smooth function. Its matrices act on b, the coefficients of its ``columns``.

    Attributes
    ----------
    name : str
        Such as "s(age)", or "s(age, by=sex)[f]" for one level of a factor.
    variables : tuple of str
        The code of its one or two arguments.
    columns : slice
        Its columns of `ModelData.X`. They are centred, unless ``by`` is numeric.
    penalties : tuple of ndarray
        For a quadratic penalty, a positive semidefinite matrix for each argument.
    difference_rows : ndarray or None
        For total variation, D such that the variation of the slope is ``sum(abs(D @ b))``.
    shape_rows : ndarray or None
        R such that ``R @ b >= 0`` implies the term's ``shape`` on the whole real line.
    smoothing : float or None
        The user's lambda.
    null_space : ndarray or None
        Columns that span the b with no penalty. They are exact, whereas the eigenvalues of a
        penalty with unevenly spaced knots do not reveal its rank.
    ranges : tuple of (float, float)
        Each argument's least and greatest training value, or its ``cyclic`` interval.
    """

    name: str
    variables: tuple[str, ...]
    columns: slice
    penalties: tuple[Array, ...]
    difference_rows: Array | None = None
    shape_rows: Array | None = None
    smoothing: float | None = None
    null_space: Array | None = None
    ranges: tuple[tuple[float, float], ...] = ()


def get_smooth_terms(encoder: object) -> list[SmoothTerm]:
    """Return the terms of a trained or loaded encoder, in the order of their columns."""
    return list(getattr(encoder, "smooth_terms", ()))


def list_term_names(terms: Sequence[SmoothTerm], factors: Sequence[AbsorbedFactor]) -> list[str]:
    """Return the names of an additive model's smooths, and then of its random factors."""
    return [*(term.name for term in terms), *(f"(1 | {factor.name})" for factor in factors)]


def list_penalty_names(terms: Sequence[SmoothTerm], factors: Sequence[AbsorbedFactor]) -> list[str]:
    """Return `list_term_names`, with a surface once for each of its variables."""
    names = [
        term.name + f"[{variable}]" * (len(term.variables) > 1)
        for term in terms
        for variable in term.variables
    ]
    return names + list_term_names((), factors)
