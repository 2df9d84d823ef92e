"""The penalised quantile fit at each tau.

With the pilot's coefficients b0 and densities f, the fit minimises

    sum(w_i rho(y_i - x_i'b - u_i)) + (b - b0)' S (b - b0) / 2 + sum(lambda_f |u_f - u0_f|^2 / 2),

where w_i is the row's weight times ``f_i / (tau (1 - tau))``, over any design effect. The scores
then have the variance H, their Hessian, so a `Smoother` can select the lambdas. A tail borrows its
shape from all rows, and departs from it where the data require. For that, S includes a ridge on the
null space of each term's penalty, with a lambda of its own.

A term with a total-variation penalty or the user's ``smoothing`` has b0 = 0. It adds ``lambda / 2``
times the total variation of its slope, or ``lambda / 2`` times ``b'S_j b``. If any term has
``smoothing``, w is just the sampling weights, scaled to mean 1, times the frequencies. An automatic
total variation has the gradient's size that is selected for the quadratic penalty on ``D b``.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrci._data.smooth_terms import SmoothTerm
from qrci._dependence.base import Dependence
from qrci._estimators.additive.pilot import Pilot
from qrci._estimators.additive.quantile_model import QuantileModel, SmoothTest, stack_rows
from qrci._estimators.additive.sampling import Sample
from qrci._estimators.additive.smoother import build_penalty_block
from qrci._solver import Problem
from qrci._solver.quadratic import QuadraticProblem, QuadraticSolution, solve_quadratic
from qrci._typing import Array


@dataclass(frozen=True)
class AdditiveFit:
    """The fit at one tau. The tuples follow the order of the terms, or of ``problem.levels``."""

    tau: float
    problem: QuadraticProblem
    solution: QuadraticSolution
    term_lambdas: tuple[Array, ...]
    term_edf: tuple[float, ...]
    factor_lambdas: tuple[float, ...]
    factor_edf: tuple[float, ...]
    covariance: Array
    df: float
    tests: tuple[SmoothTest, ...]
    # For each factor and level: the covariance of its effect with b, and last its variance.
    effect_covariances: tuple[Array, ...]


def fit_additive(
    problem: Problem, terms: Sequence[SmoothTerm], taus: Sequence[float], dependence: Dependence
) -> list[AdditiveFit]:
    """Select the smoothness and fit the model at each of ``taus``, from one pilot."""
    sample = Sample(problem, dependence)
    blocks = [build_penalty_block(term) for term in terms]
    order = np.argsort([codes.max() for codes in problem.levels])
    pilot = Pilot(problem.X, problem.y, blocks, [problem.levels[j] for j in order], sample)
    return [_fit_quantile(problem, terms, tau, pilot, sample, np.argsort(order)) for tau in taus]


def _fit_quantile(
    problem: Problem,
    terms: Sequence[SmoothTerm],
    tau: float,
    pilot: Pilot,
    sample: Sample,
    factor_indices: Array,
) -> AdditiveFit:
    model = QuantileModel(problem.y, terms, tau, pilot, sample)
    smoother, loss_scale, p = model.smoother, model.loss_scale, problem.X.shape[1]
    penalty = smoother.penalty[:p, :p] / loss_scale
    term_lambdas, absolute_rows = [], []
    for index, (term, selected) in enumerate(zip(terms, smoother.lambdas, strict=False)):
        if term.difference_rows is not None:
            selected = np.sqrt(selected * model.compute_variation_ratio(index))
        lambdas = selected / loss_scale
        term_lambdas.append(
            lambdas if term.smoothing is None else np.full(len(lambdas), term.smoothing)
        )
        if term.difference_rows is not None:
            penalty[term.columns, term.columns] = 0
            absolute_rows.append((term.columns, term_lambdas[-1] / 2 * term.difference_rows))
    shape_rows = [(term.columns, term.shape_rows) for term in terms if term.shape_rows is not None]
    factors = len(smoother.blocks) + factor_indices
    quadratic = QuadraticProblem(
        problem.X,
        problem.y,
        weights=smoother.precisions / model.densities / loss_scale,
        penalty=(penalty + penalty.T) / 2,
        center=smoother.center[:p],
        levels=problem.levels,
        level_penalties=tuple(float(smoother.lambdas[j][0] / loss_scale) for j in factors),
        level_centers=tuple(smoother.center[smoother.factor_columns[j]] for j in factor_indices),
        absolute_rows=stack_rows(absolute_rows, p),
        inequalities=stack_rows(shape_rows, p),
    )
    edf, factor_edf = model.compute_edf()
    term_edf = tuple(float(edf[term.columns].sum()) for term in terms)
    df = max(float(sample.counts.sum() - edf.sum() - sum(factor_edf)), 1)
    if sample.is_dependent:
        df = sample.dependence.compute_df(problem)
    solution, covariance = solve_quadratic(quadratic, tau), model.compute_covariance()
    if absolute_rows:
        # The covariance is that of the quadratic approximation, so its error is added.
        difference = solution.coef - smoother.parameters[:p]
        covariance += np.outer(difference, difference)
    effect_covariances = model.compute_effect_covariances()
    return AdditiveFit(
        tau,
        quadratic,
        solution,
        tuple(term_lambdas),
        term_edf,
        quadratic.level_penalties,
        tuple(factor_edf[j] for j in factor_indices),
        covariance,
        df,
        tuple(model.test_smooth(j, value, df) for j, value in enumerate(term_edf)),
        tuple(effect_covariances[j] for j in factor_indices),
    )
