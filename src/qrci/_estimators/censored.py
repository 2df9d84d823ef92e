"""What the two estimators for a censored response share."""

from abc import ABC
from dataclasses import replace
from typing import ClassVar

from qrci._data.matrices import as_dense
from qrci._data.model_data import ModelData
from qrci._estimators.base import Estimation, Estimator
from qrci._solver import Problem
from qrci._typing import Array
from qrci._validation import MAX_CELLS, check_size


def get_dense_problem(data: ModelData) -> Problem:
    """Return the problem with a dense design. The solvers hold up to four copies of that."""
    problem, (n, p) = data.problem, data.X.shape
    check_size(n * p, MAX_CELLS // 4, "cells (rows times columns) in a censored model")
    return problem if problem.design.is_dense else replace(problem, X=as_dense(problem.X))


class CensoredEstimation(Estimation):
    """A fit without the check loss and R1 of the recorded response, which censoring distorts."""

    statistic_names: ClassVar[tuple[str, ...]] = ("rank", "constant_coef", "implicit_factor_count")


class CensoredEstimator(Estimator, ABC):
    """Base class of the estimators whose quantiles are those of the response before censoring."""

    title: ClassVar[str] = "Censored quantile regression"
    family: ClassVar[str] = "censored"
    is_censored: ClassVar[bool] = True

    def fit_data(self, data: ModelData, taus: Array, block_length: int | None = None) -> Estimation:
        """Fit ``data``, and return the estimate with what inference needs."""
        return CensoredEstimation(self, data.require_full_rank(), taus, block_length).evaluate_fit()
