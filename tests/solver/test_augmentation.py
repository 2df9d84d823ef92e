"""Penalties, constraints and non-crossing, against HiGHS on the full program."""

import hard_cases
import numpy as np
import pytest
import scipy.sparse
from degeneracy import check_constraints, check_lasso, check_panel_terms, penalized_loss
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import (
    compute_check_loss,
    make_degenerate_panel,
    make_degenerate_problem,
    make_dummies,
    make_growth_data,
    make_linear_data,
    solve_constrained_lp,
    solve_full_lp,
    solve_lasso_lp,
)
from scipy.interpolate import BSpline

from qrci import QuantReg
from qrci._solver import Problem, solve_problem, tableau
from qrci._solver.constraints import Constraints, solve_constrained
from qrci._solver.lasso import Lasso
from qrci._solver.noncrossing import solve_noncrossing_with_effects

seeds = st.integers(0, 2**32)


@settings(max_examples=150)
@given(seeds)
def test_lasso_matches_highs_with_exact_zeros(seed):
    check_lasso(seed)


@settings(max_examples=120)
@given(seeds)
def test_constrained_and_noncrossing_fits_match_highs(seed):
    check_constraints(seed)


@settings(max_examples=25)
@given(seeds)
def test_lasso_and_constraints_match_highs_with_absorbed_effects(seed):
    check_panel_terms(seed)


def test_lasso_falls_back_to_column_generation(monkeypatch):
    monkeypatch.setattr(tableau, "_MAX_CELLS", 0)
    for seed in range(40):
        check_lasso(seed)


@pytest.mark.parametrize(("n", "p"), [(60, 300), (3000, 25)])
def test_tableau_path_is_optimal_with_pivots_split_across_calls(n, p, monkeypatch):
    monkeypatch.setattr(tableau, "_CELLS_PER_CALL", 20_000)
    monkeypatch.delattr(Lasso, "_fit_by_augmentation")
    (y, X), alphas = make_linear_data(n, p, heteroscedastic=True), np.geomspace(0.2, 0.002, 12)
    fit = QuantReg(y, X).fit_regularized(0.7, alphas, standardize=False)
    for alpha, coef in list(fit.path.iterrows())[::4]:
        lam, r = n * alpha * (np.arange(p) > 0), y - X @ coef
        assert_allclose(
            r @ (0.7 - (r < 0)) + lam @ coef.abs(), solve_lasso_lp(y, X, 0.7, lam), 1e-9
        )


@pytest.mark.parametrize("max_cells", [0, 10**7])
def test_lasso_on_wide_sparse_matrix_matches_highs(max_cells, monkeypatch):
    monkeypatch.setattr(tableau, "_MAX_CELLS", max_cells)
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(400), rng.random((400, 900)) < 0.03])
    y = 2 * X[:, 1:9].sum(axis=1) + rng.normal(size=400)
    model = QuantReg(y, scipy.sparse.csr_array(X))
    fit = model.fit_regularized(0.4, 0.03)
    actual, lam = penalized_loss(fit, y, X)
    assert scipy.sparse.issparse(model.exog)
    assert len(fit.selected) > 100
    assert_allclose(actual, solve_lasso_lp(y, X, 0.4, lam), 1e-9)


def test_lasso_is_exact_on_hard_cases():
    """For the 80-digit certificate, each column's penalty is expressed as two more rows."""
    for case in (case for case in hard_cases.cases(0) if case.X.size <= 2500):
        w = np.ones(len(case.y)) if case.weights is None else case.weights
        fit = QuantReg(case.y, case.X, weights=case.weights).fit_regularized(case.tau, 0.02)
        lam = 0.02 * w.sum() * fit.penalties.to_numpy()
        E, lam = np.eye(len(lam))[lam > 0], lam[lam > 0]
        X, y = np.vstack([case.X, E, -E]), np.pad(case.y, (0, 2 * len(E)))
        augmented = hard_cases.Case(case.name, X, y, case.tau, np.r_[w, lam, lam])
        assert hard_cases.excess_loss(augmented, fit.params) <= 1e-9, case.name


@pytest.mark.parametrize("tau", [0.2, 0.5])
def test_tall_constrained_fit_is_certified_on_reduced_problem(tau):
    y, X = make_linear_data(10_000, 6)
    R, equal = -np.eye(6)[1:4], (np.array([[0, 0, 0, 0, 1, 1]]), np.array([0.5]))
    at_least = (R, np.array([0, -50, -0.2]))
    result = QuantReg(y, X).fit(tau, constraints=[at_least, (*equal, "=")])
    assert_allclose(
        result.objective, solve_constrained_lp(y, X, [tau], None, at_least, equal), 1e-10
    )
    assert result.binding.tolist() == [True, False, True, True]
    assert_allclose(result.rank_scores @ X[:, [0, 2]], 0, atol=1e-7)
    assert len(result.raw.solutions[0].augmented.problem.y) < 1000


def test_increasing_spline_on_decreasing_data_is_constant():
    rng = np.random.default_rng(0)
    x, knots = rng.random(12_000), np.r_[[0] * 3, np.linspace(0, 1, 12), [1] * 3]
    y, basis = rng.normal(-x, 0.3), BSpline(knots, np.eye(14), 3)
    differences = np.diff(basis(np.linspace(0, 1, 300)), axis=0)
    result = QuantReg(y, basis(x)).fit(0.1001, constraints=(differences, 0))
    assert_allclose(result.params, np.quantile(y, 0.1001, method="inverted_cdf"))
    assert result.binding.all()


@pytest.mark.parametrize("min_rows", [0, np.inf])
def test_binding_bound_matches_fit_with_fixed_coefficient(min_rows, monkeypatch):
    monkeypatch.setattr("qrci._solver.constraints._MIN_ACTIVE_SET_ROWS", min_rows)
    for case in (case for case in hard_cases.cases(0) if case.X.shape[1] > 1):
        model, last_column = QuantReg(case.y, case.X, weights=case.weights), case.X[:, -1]
        unconstrained_coef = model.fit(case.tau).params.iloc[-1]
        bound = (
            unconstrained_coef + 0.3 * abs(unconstrained_coef) + 1e-3 / np.abs(last_column).max()
        )
        result = model.fit(case.tau, constraints=(np.eye(case.X.shape[1])[-1], bound))
        reduced = QuantReg(case.y - bound * last_column, case.X[:, :-1], weights=case.weights).fit(
            case.tau
        )
        assert_allclose(result.objective, reduced.objective, 1e-9, err_msg=case.name)


def test_noncrossing_spline_matches_joint_optimum():
    model, taus = (
        QuantReg.from_formula("kg ~ bs(age, df=9)", make_growth_data(300)),
        [0.9, 0.05, 0.1, 0.95],
    )
    path = model.fit(taus, noncrossing=True)
    expected = solve_constrained_lp(model.endog, model.exog, taus, noncrossing_rows=model.exog)
    assert model.fit(taus).objective.sum() < expected - 1e-3
    assert_allclose(path.objective.sum(), expected, 1e-9)
    assert (np.diff(path.predict().sort_index(axis=1)) >= 0).all()


@pytest.mark.parametrize("seed", range(20))
def test_noncrossing_with_absorbed_effects_matches_highs(seed):
    y, X, factors, _, weights = make_degenerate_panel(seed)
    levels = tuple(np.unique(factor, return_inverse=True)[1] for factor in factors.T)
    W, p, taus = np.hstack([X, make_dummies(*levels)]), X.shape[1], [0.6, 0.3, 0.35]
    R = np.eye(min(p, seed % 2), W.shape[1])
    constraints = Constraints(R[:, :p], np.ones(len(R)), np.zeros(len(R), dtype=bool))
    problem = Problem(X.astype(float), y.astype(float), weights, levels=levels)
    starts = [solve_constrained(solve_problem(problem, tau), constraints)[0] for tau in taus]
    solutions = solve_noncrossing_with_effects(starts, constraints)
    coef = np.array([np.concatenate([s.coef, *s.effects]) for s in solutions])
    w = problem.design.loss_weights
    actual = sum(compute_check_loss(y, W, b, tau, w) for b, tau in zip(coef, taus, strict=True))
    at_least = (R, constraints.targets) if len(R) else None
    assert_allclose(
        actual, solve_constrained_lp(y, W, taus, weights, at_least, noncrossing_rows=W), 1e-9, 1e-9
    )
    assert np.diff(W @ coef[np.argsort(taus)].T).min() > -1e-10


def test_optimum_with_unknown_highs_status_is_certified():
    y, X, tau, weights = make_degenerate_problem(1181)
    path = QuantReg(y, X, weights=weights).fit([tau, 0.3, 0.35, 0.52, 0.6])
    assert_allclose(path.objective[0.6], solve_full_lp(y, X, 0.6, weights)[0], 1e-9)
