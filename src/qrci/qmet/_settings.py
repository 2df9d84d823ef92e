"""The options of a marginal test."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal

from qrci import _parallel
from qrci._validation import check_alpha, check_choice, check_count
from qrci.errors import emit_warning
from qrci.qmet._inputs import Candidates
from qrci.qmet._method_selection import find_score_only_option

METHODS = ("auto", "adaptive", "score", "bonferroni", "aov", "cpb")
_RESAMPLING_METHODS = ("auto", "adaptive", "score", "cpb")


@dataclass(frozen=True)
class Settings:
    """The validated options of a test."""

    method: str
    n_boot: int | None
    c: float | Literal["double"] | None
    alpha: float
    n_jobs: int | None
    progress: bool | None

    def __post_init__(self) -> None:
        check_alpha(self.alpha, interval=False)
        _parallel.check_jobs(self.n_jobs)
        if self.n_boot is not None:
            check_count(self.n_boot, "n_boot", minimum=int(self.method not in ("auto", "score")))
            if not self.is_resampling:
                raise TypeError(f"method={self.method!r} does not resample, so it takes no n_boot.")
        if self.c is not None and self.method not in ("auto", "adaptive"):
            raise TypeError(f"c is an option of method='adaptive'; got method={self.method!r}.")
        if not (isinstance(self.c, Real) and float(self.c) >= 0):
            check_choice(self.c, "c (a number, 0 or more)", (None, "double"))
        if self.method == "cpb" or self.c == 0:
            emit_warning(
                "The ordinary bootstrap (method='cpb' or c=0) is invalid after selection: it "
                "rejects a true null far more often than alpha."
            )

    def check_c_applies(self, candidates: Candidates) -> None:
        """Raise if ``c`` is set, and the other arguments make "auto" run the score method."""
        if self.c is None or self.method != "auto":
            return
        if (
            not self.draw_count
            or candidates.basis is not None
            or candidates.covariates.shape[1] > 1
            or find_score_only_option(candidates)
        ):
            raise TypeError(
                "c has no effect: with given, basis, weights, groups, missing values in X or "
                "n_boot=0, method='auto' runs the score method. Remove c."
            )

    @property
    def is_resampling(self) -> bool:
        """Whether the method draws resamples or permutations."""
        return self.method in _RESAMPLING_METHODS

    @property
    def draw_count(self) -> int:
        """The number of resamples or permutations."""
        return 999 if self.n_boot is None else self.n_boot
