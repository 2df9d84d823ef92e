"""The lasso under linear constraints, against HiGHS on the full primal program."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import (
    STRICT_TOLERANCES,
    compute_check_loss,
    make_degenerate_panel,
    make_degenerate_problem,
    make_dummies,
    make_linear_data,
)
from scipy import sparse
from scipy.optimize import linprog

from qrci._dependence.base import Dependence
from qrci._estimators.double_selection import run_double_selection
from qrci._estimators.lasso_tuning import Tuner, build_default_grid
from qrci._solver import Problem, tableau
from qrci._solver.constraints import Constraints, Infeasible
from qrci._solver.lasso import ColumnScales, Lasso


def solve_primal(y, X, tau, weights, lam, constraints):
    """Return the minimum of ``sum(w rho) + lam @ abs(b)``, or None if it is infeasible."""
    (A, t, is_equality), (n, p) = constraints, X.shape
    is_excluded = np.tile(np.isinf(lam), 2)
    cost = np.r_[np.where(is_excluded, 0, np.tile(lam, 2)), tau * weights, (1 - tau) * weights]
    bounds = np.column_stack([0 * cost, np.where(np.pad(is_excluded, (0, 2 * n)), 0, np.inf)])
    A = np.pad(A, ((0, 0), (0, p - A.shape[1])))
    A = sparse.csr_array(np.hstack([A, -A, np.zeros((len(A), 2 * n))]))
    fit_rows = sparse.hstack([sparse.csr_array(np.hstack([X, -X])), sparse.eye(n), -sparse.eye(n)])
    equalities = sparse.vstack([fit_rows, A[is_equality]]), np.append(y, t[is_equality])
    result = linprog(
        cost, -A[~is_equality], -t[~is_equality], *equalities, bounds, options=STRICT_TOLERANCES
    )
    assert result.status in (0, 2), result.message
    return None if result.status else result.fun


def draw_constraints(rng, p):
    """Return a random union of sign, sum-to-one, box, order and dense constraints."""
    identity = np.eye(p)
    subset = identity[rng.random(p) < rng.choice([0.3, 0.7, 1])]
    dense = rng.integers(-1, 3, (rng.integers(1, 4), p))
    kinds = [
        (subset, 0, False),
        (subset * rng.choice([-2, 0.5], (len(subset), 1)), 0, rng.random(len(subset)) < 0.1),
        (np.ones((1, p)), 1, True),
        (np.vstack([identity, -identity]), -0.3, False),
        (identity[rng.integers(p, size=1)], 0.1, rng.random() < 0.5),
        (np.diff(identity[:12], axis=0), 0, False),
        (dense, rng.integers(-2, 3, len(dense)), rng.random(len(dense)) < 0.3),
    ]
    selected = [kinds[k] for k in rng.choice(len(kinds), rng.integers(1, 4), replace=False)]
    return Constraints(
        np.vstack([rows for rows, _, _ in selected], dtype=float),
        np.concatenate([np.full(len(rows), t, float) for rows, t, _ in selected]),
        np.concatenate([np.full(len(rows), flag, bool) for rows, _, flag in selected]),
    )


def draw_case(seed, kind):
    """Return a problem's scales, tau, penalties and constraints, and its dense design."""
    rng = np.random.default_rng(seed)
    if kind == "absorbed":
        y, X, factors, tau, weights = make_degenerate_panel(seed)
        levels = tuple(np.unique(factor, return_inverse=True)[1] for factor in factors.T)
    else:
        (y, X, tau, weights), levels = make_degenerate_problem(seed), ()
    free_candidates = X.shape[1]
    if len(y) < 300 or not free_candidates:
        extra_shape = len(y), 130 if kind == "sparse" else rng.choice([1, 8, 60])
        X = np.hstack([X, rng.integers(1, 3, extra_shape) * (rng.random(extra_shape) < 0.3)])
    X, y, p = X.astype(float), y.astype(float), X.shape[1]
    factors = rng.choice([1, 1, 1, 0.3, 0, np.inf], p)
    factors[free_candidates:] = factors[free_candidates:].clip(0.3)
    matrix = sparse.csr_array(X) if kind == "sparse" else X
    scales = ColumnScales(Problem(matrix, y, weights, levels=levels))
    penalties = scales.compute_penalties(factors, standardize=seed % 3 > 0)
    W = np.hstack([X, make_dummies(*levels)]) if levels else X
    constraints = draw_constraints(rng, p)
    # A constraint on excluded columns alone can raise before any fit, and has a separate test.
    is_kept = constraints.rows[:, np.isfinite(penalties)].any(axis=1) | (constraints.targets == 0)
    return scales, tau, penalties, constraints.select_rows(is_kept), W


def check_fit(lasso, alpha, constraints, W, weights):
    """Assert that the fit is optimal and feasible, or that the reported subset is infeasible."""
    y, tau, p = lasso.problem.y, lasso.tau, len(lasso.penalties)
    lam = np.pad(alpha * weights.sum() * lasso.penalties, (0, W.shape[1] - p))
    expected = solve_primal(y, W, tau, weights, lam, constraints)
    if expected is None:
        with pytest.raises(Infeasible) as raised:
            lasso.fit(alpha)
        subset = constraints.select_rows(np.array(raised.value.indices))
        assert solve_primal(y, W, tau, weights, lam, subset) is None
        return
    fit = lasso.fit(alpha)
    coef = np.concatenate([fit.coef, *fit.effects])
    actual = compute_check_loss(y, W, coef, tau, weights) + lam[coef != 0] @ np.abs(coef[coef != 0])
    assert_allclose(actual, expected, 1e-9, 1e-9)
    residuals = constraints.targets - constraints.rows @ fit.coef
    assert np.where(constraints.is_equality, np.abs(residuals), residuals).max(initial=0) < 1e-10
    assert (np.abs(fit.coef[(fit.coef != 0) & (lasso.penalties > 0)]) > 1e-11).all()


def check_path(seed, kind):
    scales, tau, penalties, constraints, W = draw_case(seed, kind)
    lasso = Lasso(scales, tau, penalties, constraints=constraints)
    for alpha in (2.0, 0.05, 2e-3):
        check_fit(lasso, alpha, constraints, W, scales.problem.design.loss_weights)


def check_grid_start(seed, kind):
    scales, tau, penalties, constraints, _ = draw_case(seed, kind)
    lasso = Lasso(scales, tau, penalties, constraints=constraints)
    try:
        start = build_default_grid(lasso)[0]
        fits = [lasso.fit(factor * start).coef for factor in (1000, 1, 0.999)]
    except Infeasible:
        return
    limit, first, second = (np.where(np.isinf(penalties), 0, penalties) @ np.abs(b) for b in fits)
    assert_allclose(first, limit, 1e-7)
    # With tied responses, the unconstrained start too is only an upper bound.
    if lasso.max_alpha and len(np.unique(scales.problem.y)) == len(scales.problem.y):
        assert second > limit


def make_tuner(constraints, n=150, p=12):
    y, X = make_linear_data(n, p, heteroscedastic=True)
    scales = ColumnScales(Problem(X, y))
    penalties = scales.compute_penalties(np.r_[0, 0, np.ones(p - 2)], standardize=True)
    return Tuner(scales, 0.4, penalties, Dependence(), 4, 0, constraints=constraints)


def make_simplex_constraints(p=12):
    """Return the constraints that the slopes are nonnegative and sum to 1."""
    slopes = np.eye(p)[1:]
    return Constraints(
        np.vstack([slopes, slopes.sum(axis=0)]), np.eye(p)[-1], np.arange(p) == p - 1
    )


@pytest.mark.parametrize(("kind", "count"), [("dense", 80), ("sparse", 15), ("absorbed", 20)])
def test_path_matches_highs(kind, count):
    for seed in range(count):
        check_path(seed, kind)


@pytest.mark.parametrize(("kind", "count"), [("dense", 50), ("sparse", 10)])
def test_column_generation_matches_highs(kind, count, monkeypatch):
    monkeypatch.setattr(tableau, "_MAX_CELLS", 0)
    for seed in range(count):
        check_path(seed, kind)


@pytest.mark.parametrize(("n", "p"), [(60, 200), (1500, 25)])
def test_simplex_constraints_need_only_the_tableau(n, p, monkeypatch):
    monkeypatch.delattr(Lasso, "_fit_by_augmentation")
    tuner = make_tuner(constraints := make_simplex_constraints(p), n, p)
    lasso = tuner.create_lasso()
    for alpha in build_default_grid(lasso)[::12]:
        check_fit(lasso, alpha, constraints, tuner.problem.X, np.ones(n))
        assert (lasso.fit(alpha).coef[1:] >= 0).all()


def test_fit_with_held_out_rows_matches_highs():
    for seed in range(25):
        scales, tau, penalties, constraints, W = draw_case(seed, "dense")
        counts = np.random.default_rng(seed).integers(len(W) < 50, 3, len(W)).astype(float)
        lasso = Lasso(scales, tau, penalties, counts, constraints=constraints)
        check_fit(lasso, 0.03, constraints, W, counts * scales.problem.design.loss_weights)


@pytest.mark.parametrize(("kind", "count"), [("dense", 60), ("absorbed", 8)])
def test_default_grid_starts_at_last_breakpoint(kind, count):
    for seed in range(count):
        check_grid_start(seed, kind)


def test_constraint_on_excluded_column_raises_with_its_position():
    tuner = make_tuner(None)
    penalties = np.where(np.arange(12) == 5, np.inf, tuner.penalties)
    constraints = Constraints(np.eye(12)[3:6], np.ones(3), np.zeros(3, dtype=bool))
    with pytest.raises(Infeasible, match=r"indices \[2\]"):
        Lasso(tuner.scales, 0.4, penalties, constraints=constraints).fit(0.1)


def test_cross_validation_folds_satisfy_constraints():
    """With every coefficient fixed, the held-out loss is the same at every alpha."""
    coef = np.linspace(-1, 1, 12)
    tuner = make_tuner(Constraints(np.eye(12), coef, np.ones(12, dtype=bool)))
    expected = compute_check_loss(tuner.problem.y, tuner.problem.X, coef, 0.4) / 150
    assert_allclose(tuner.cross_validate(np.array([0.5, 0.01])).values, expected)


def test_bic_subtracts_binding_constraints_from_degrees_of_freedom():
    tuner = make_tuner(make_simplex_constraints())
    coef = tuner.create_lasso().fit(0.01).coef
    # One free slope is not counted, and the sum removes one degree of freedom.
    k = np.count_nonzero(coef[1:]) - 2
    mean_loss = compute_check_loss(tuner.problem.y, tuner.problem.X, coef, 0.4) / 150
    expected = 300 * np.log(mean_loss) + k * (np.log(150) + 2 * np.log(10))
    assert_allclose(tuner.compute_bic(np.array([0.01])).values, expected)


def test_adaptive_lasso_satisfies_constraints():
    tuner = make_tuner(constraints := make_simplex_constraints()).to_adaptive()
    alpha = tuner.cross_validate(None).best_alpha
    check_fit(tuner.create_lasso(), alpha, constraints, tuner.problem.X, np.ones(150))


def test_double_selection_ignores_constraints():
    actual, expected = (
        run_double_selection(make_tuner(constraints), np.array([1]))[0].coef
        for constraints in (make_simplex_constraints(), None)
    )
    assert_array_equal(actual, expected)
