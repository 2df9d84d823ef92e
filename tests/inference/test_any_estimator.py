"""The bootstraps that reweight rows, on an estimator that is not the linear program."""

import pickle
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qrci._dependence.base import Clustered, Dependence, TwoWay
from qrci._dependence.serial import Serial
from qrci._estimators.fit import Fit
from qrci._solver import Problem, solve_path
from qrci.errors import InferenceError, InputError
from qrci.inference import PWY, WXY, XY, Boot, Bootstrap, Perturbation
from qrci.inference.bias import estimate_bias
from qrci.inference.registry import METHODS, resolve_method
from qrci.inference.runner import get_incompatibility_reason, run_inference
from qrci.inference.saturation import find_saturated_taus

TAUS = (0.3, 0.6)
ROW_COUNT = 400
GROUPS = np.arange(ROW_COUNT) // 5
DEPENDENCES = {
    "rows": Dependence(),
    "clusters": Clustered(GROUPS, has_user_groups=True),
    "two_way": TwoWay(np.arange(ROW_COUNT) % 23, GROUPS, has_user_groups=True),
    "time": Serial(np.arange(float(ROW_COUNT))),
}


def make_problem():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, ROW_COUNT)) + rng.normal(size=(2, ROW_COUNT))[:, GROUPS]
    weights = rng.uniform(0.5, 2, ROW_COUNT)
    return Problem(np.column_stack([np.ones(ROW_COUNT), x]), x + noise * (1 + x**2 / 9), weights)


def refit_quantiles(problem, counts):
    weights = (problem.weights * row for row in counts)
    problems = (Problem(problem.X[w > 0], problem.y[w > 0], w[w > 0]) for w in weights)
    return np.array([[s.coef for s in solve_path(each, TAUS)] for each in problems])


def refit_least_squares(problem, counts):
    weighted = (counts * problem.weights)[:, None] * problem.X.T
    return np.linalg.solve(weighted @ problem.X, weighted @ problem.y[:, None]).mT


def make_quantile_fits(dependence=DEPENDENCES["rows"]):
    """Return the linear program's fit, and the same fit as that of another estimator."""
    problem = make_problem()
    solutions = solve_path(problem, TAUS)
    plain = Fit(problem, solutions, dependence.estimate_from_scores(solutions))
    refit = partial(refit_quantiles, problem)
    return plain, Fit.from_estimate(problem, TAUS, plain.coef, plain.residuals, dependence, refit)


def make_least_squares_fit(problem, dependence=DEPENDENCES["rows"], refit=refit_least_squares):
    coef = refit_least_squares(problem, np.ones((1, ROW_COUNT)))[0]
    residuals = problem.y - coef @ problem.X.T
    return Fit.from_estimate(problem, [0.5], coef, residuals, dependence, partial(refit, problem))


@dataclass(frozen=True, kw_only=True)
class UniformWeights(Bootstrap):
    is_shared: bool = True

    def perturb(self, fit, rng, size):
        draws = (Perturbation(rng.uniform(size=(size, ROW_COUNT))) for _ in fit.taus)
        return repeat(next(draws), len(fit.taus)) if self.is_shared else draws


@pytest.mark.parametrize(
    ("method", "kind"),
    [(WXY, kind) for kind in DEPENDENCES]
    + [
        (Boot, "rows"),
        (Boot, "clusters"),
        (XY, "rows"),
        (XY, "clusters"),
        (UniformWeights, "rows"),
    ],
)
def test_draws_match_those_of_the_linear_program(method, kind):
    plain, fit = make_quantile_fits(DEPENDENCES[kind])
    assert plain.is_linear_program
    assert not fit.is_linear_program
    expected, actual = (run_inference(method(n_boot=12), each) for each in (plain, fit))
    assert_allclose(actual.draws, expected.draws, atol=1e-7)
    assert_allclose(actual.dfs(), expected.dfs(), rtol=0.05)


@pytest.mark.parametrize("kind", ["rows", "clusters"])
@pytest.mark.parametrize("method", [Boot, WXY, XY])
def test_least_squares_standard_errors_match_the_sandwich(method, kind):
    problem = make_problem()
    fit = make_least_squares_fit(problem, DEPENDENCES[kind])
    scores = problem.X * (problem.weights * fit.residuals[0])[:, None]
    if kind == "clusters":
        scores = scores.reshape(-1, 5, 2).sum(axis=1)
    influence = scores @ np.linalg.inv(problem.X.T * problem.weights @ problem.X)
    expected = np.linalg.norm(influence, axis=0)
    assert_allclose(run_inference(method(n_boot=4000), fit).bse()[0], expected, rtol=0.08)


def test_selected_taus_keep_their_draws_after_pickling():
    for fit in make_quantile_fits():
        selected = pickle.loads(pickle.dumps(fit.select_taus([1, 0]).select_taus([0])))
        assert selected.taus.tolist() == [TAUS[1]]
        assert selected.is_linear_program == fit.is_linear_program
        expected = run_inference(WXY(n_boot=5), fit).draws[:, [1]]
        assert_allclose(run_inference(WXY(n_boot=5), selected).draws, expected)


def test_refit_is_called_once_for_a_block_of_all_taus():
    plain, _ = make_quantile_fits()
    shapes = []

    def refit(counts):
        shapes.append(counts.shape)
        return refit_quantiles(plain.problem, counts)

    fit = Fit.from_estimate(plain.problem, TAUS, plain.coef, plain.residuals, Dependence(), refit)
    run_inference(Boot(n_boot=5), fit)
    assert shapes == [(5, ROW_COUNT)]


def test_failed_replicates_are_counted():
    def refit(problem, counts):
        coef = refit_least_squares(problem, counts)
        coef[:7, 0, 1] = np.nan
        return coef

    fit = make_least_squares_fit(make_problem(), refit=refit)
    result = run_inference(Boot(n_boot=50), fit)
    assert len(result.draws) == 43
    assert result.cautions[0].startswith("7 of 50 resamples had no finite estimate")
    with pytest.raises(InferenceError, match="7 of 10 resamples had no finite estimate"):
        run_inference(Boot(n_boot=10), fit)


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"boot", "wxy", "xy"}))
def test_other_methods_are_unsuitable(name):
    fit = make_least_squares_fit(make_problem())
    assert "requires the linear quantile regression estimator" in get_incompatibility_reason(
        METHODS[name](), fit
    )
    with pytest.raises(InferenceError, match="reweights rows"):
        run_inference(METHODS[name](), fit)


def test_perturbations_other_than_shared_counts_raise():
    _, fit = make_quantile_fits()
    with pytest.raises(InferenceError, match=r"accepts only Perturbation\.counts"):
        PWY().compute(fit)
    with pytest.raises(InferenceError, match="refits all taus jointly"):
        run_inference(UniformWeights(is_shared=False), fit)


def test_invalid_estimates_raise():
    problem = make_problem()
    with pytest.raises(InputError, match="without absorbed effects"):
        make_least_squares_fit(replace(problem, levels=(GROUPS,)))
    with pytest.raises(InputError, match=r"coef must have shape \(2, 2\)"):
        Fit.from_estimate(problem, TAUS, np.zeros(2), np.zeros((2, ROW_COUNT)), Dependence(), abs)
    with pytest.raises(InferenceError, match=r"refit must return an array of shape \(5, 1, 2\)"):
        run_inference(
            Boot(n_boot=5), make_least_squares_fit(problem, refit=lambda _, counts: counts)
        )


def test_wide_model_with_dummies_and_censoring_uses_only_refit():
    problem = make_problem()
    X = np.column_stack([problem.X[:, 1], np.eye(GROUPS.max() + 1)[GROUPS]])
    problem = replace(problem, X=X, y=problem.y.clip(-1))
    fit = make_least_squares_fit(problem)
    result = run_inference(Boot(n_boot=40), fit)
    assert result.bias is None
    assert "Refits" not in result.details
    assert not result.cautions
    assert find_saturated_taus(fit) == []
    assert_array_equal(estimate_bias(fit), 0)


@pytest.mark.parametrize("name", ["iid", "nid", "ker", "riid", "rnid", "mcmb"])
def test_direct_compute_rejects_another_estimator(name):
    problem = make_problem()
    refit = partial(refit_least_squares, problem)
    coef = refit(np.ones((1, ROW_COUNT)))[0]
    fit = Fit.from_estimate(
        problem, [0.5], coef, problem.y - coef @ problem.X.T, Dependence(), refit
    )
    with pytest.raises(InferenceError, match="requires the linear quantile regression estimator"):
        resolve_method(name).compute(fit)
