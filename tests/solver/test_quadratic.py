"""The penalised solver, against HiGHS on the whole quadratic program and against theorems."""

import tracemalloc
from dataclasses import replace
from itertools import pairwise

import highspy
import numpy as np
import pytest
from scipy import sparse
from scipy.interpolate import BSpline
from scipy.linalg import block_diag, null_space
from scipy.optimize import Bounds, LinearConstraint, minimize

from qrci._solver import Problem, check_loss, solve_problem
from qrci._solver.quadratic import (
    QuadraticProblem,
    interior_point,
    solve_noncrossing_quadratic,
    solve_quadratic,
)
from qrci.errors import SizeLimitError, SolverError

BASIS_SIZE = 8
SLOPES = np.diff(np.eye(BASIS_SIZE), axis=0)
CURVATURES = np.diff(np.eye(BASIS_SIZE), 2, axis=0)
FEATURES = {
    "plain": {},
    "ties": {"has_ties": True},
    "factor": {"level_counts": (7,)},
    "crossed": {"level_counts": (9, 4), "has_ties": True},
    "inequalities": {"inequalities": np.vstack([SLOPES, -CURVATURES])},
    "absolute": {"absolute_rows": 0.7 * CURVATURES, "has_ties": True},
    "linear": {"absolute_rows": 0.7 * CURVATURES, "inequalities": SLOPES, "smoothing": 0},
    "all": {"absolute_rows": CURVATURES, "inequalities": SLOPES, "level_counts": (3, 6)},
}


def make_problem(seed, row_count=60, smoothing=2.0, has_ties=False, level_counts=(), **extra_rows):
    rng = np.random.default_rng(seed)
    x = rng.random(row_count)
    y = np.sin(4 * x) + rng.normal(size=row_count) * (0.2 + x)
    if has_ties:
        x, y = x.round(1), y.round()
    knots = np.arange(-3, BASIS_SIZE + 1) / (BASIS_SIZE - 3)
    return QuadraticProblem(
        BSpline.design_matrix(x, knots, 3).toarray(),
        y,
        rng.integers(1, 4, row_count).astype(float),
        smoothing * CURVATURES.T @ CURVATURES,
        rng.normal(size=BASIS_SIZE) / 4,
        tuple(rng.permutation(row_count) % count for count in level_counts),
        tuple(rng.uniform(1, 5) for _ in level_counts),
        tuple(rng.normal(size=count) / 4 for count in level_counts),
        **extra_rows,
    )


def expand_problem(problem):
    """The design, penalty and centre with the effects as indicator columns."""
    identities = [np.eye(len(centers)) for centers in problem.level_centers]
    indicators = [eye[codes] for eye, codes in zip(identities, problem.levels, strict=True)]
    penalties = map(np.multiply, problem.level_penalties, identities, strict=True)
    center = np.concatenate([problem.center, *problem.level_centers])
    return np.hstack([problem.X, *indicators]), block_diag(problem.penalty, *penalties), center


def pad_rows(rows, column_count):
    rows = np.empty((0, 0)) if rows is None else rows
    return np.pad(rows, ((0, 0), (0, column_count - rows.shape[1])))


def compute_objective(problem, tau, solution):
    W, S, center = expand_problem(problem)
    b = np.concatenate([solution.coef, *solution.effects])
    loss = problem.weights @ check_loss(problem.y - W @ b, tau)
    variation = np.abs(pad_rows(problem.absolute_rows, len(b)) @ b).sum()
    return loss + variation + (b - center) @ S @ (b - center) / 2


def solve_whole_program(problems, taus, ordered_rows=None):
    """The optimal objective, with each residual split into its positive and negative parts."""
    designs, penalties, centers = zip(*map(expand_problem, problems), strict=True)
    p, S, center = len(centers[0]), block_diag(*penalties), np.concatenate(centers)
    D = block_diag(*(pad_rows(problem.absolute_rows, p) for problem in problems))
    W = np.vstack([block_diag(*designs), D])
    y = np.concatenate([*(problem.y for problem in problems), np.zeros(len(D))])
    weights = np.concatenate([problem.weights for problem in problems])
    row_taus, ones = np.repeat(taus, len(problems[0].y)), np.ones(len(D))
    ordered = designs[0] if ordered_rows is None else pad_rows(ordered_rows, p)
    shapes = block_diag(*(pad_rows(problem.inequalities, p) for problem in problems))
    A = np.vstack([shapes, np.kron(np.diff(np.eye(len(taus)), axis=0), ordered)])
    cost = np.concatenate([-S @ center, weights * row_taus, ones, weights * (1 - row_taus), ones])
    identity = np.eye(len(y))
    rows = sparse.csr_array(
        np.vstack([np.hstack([W, identity, -identity]), pad_rows(A, len(cost))])
    )
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("qp_iteration_limit", 3000)
    lower = np.where(np.arange(len(cost)) < len(S), -np.inf, 0)
    highs.addVars(len(cost), lower, np.full(len(cost), np.inf))
    highs.changeColsCost(len(cost), np.arange(len(cost)), cost)
    bounds = np.append(y, np.zeros(len(A))), np.append(y, np.full(len(A), np.inf))
    highs.addRows(rows.shape[0], *bounds, rows.nnz, rows.indptr, rows.indices, rows.data)
    if S.any():
        H = sparse.csc_array(np.pad(np.tril(S), (0, 2 * len(y))))
        highs.passHessian(len(cost), H.nnz, 1, H.indptr, H.indices, H.data)
    highs.run()
    if highs.getModelStatus() == highspy.HighsModelStatus.kOptimal:
        return highs.getObjectiveValue() + center @ S @ center / 2
    # HiGHS's active set method can cycle on a degenerate program.
    H, rows, n = np.pad(S, (0, 2 * len(y))), rows.toarray(), len(y)
    result = minimize(
        lambda x: (x @ (cost + H @ x / 2), cost + H @ x),
        np.zeros(len(cost)),
        jac=True,
        method="SLSQP",
        bounds=Bounds(lower),
        constraints=[LinearConstraint(rows[:n], y, y), LinearConstraint(rows[n:], 0)],
        options={"ftol": 1e-10, "maxiter": 500},
    )
    assert result.success
    return result.fun + center @ S @ center / 2


def assert_optimality_conditions(problem, tau, solution):
    W, S, center = expand_problem(problem)
    b = np.concatenate([solution.coef, *solution.effects])
    residuals, dual = problem.y - W @ b, solution.dual
    np.testing.assert_allclose(solution.residuals, residuals, atol=1e-6)
    assert ((tau - 1 <= dual) & (dual <= tau)).all()
    gap = problem.weights @ (check_loss(residuals, tau) - dual * residuals)
    assert gap <= 1e-11 * solution.objective
    score = (problem.weights * dual) @ W
    np.testing.assert_allclose(S @ (b - center), score, atol=1e-9 * problem.weights.sum())


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("tau", [0.01, 0.3, 0.5, 0.99])
def test_objective_matches_a_general_solver(features, tau):
    for seed in range(3):
        problem = make_problem(seed, **FEATURES[features])
        solution = solve_quadratic(problem, tau)
        assert solution.objective == pytest.approx(solve_whole_program([problem], [tau]), rel=1e-7)
        assert solution.objective == pytest.approx(compute_objective(problem, tau, solution))
        assert (pad_rows(problem.inequalities, BASIS_SIZE) @ solution.coef >= -1e-11).all()


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("is_at_fitted_rows", [True, False])
def test_noncrossing_objective_matches_a_general_solver(features, is_at_fitted_rows):
    taus, base = [0.4, 0.45, 0.55], make_problem(1, 30, **FEATURES[features])
    rng = np.random.default_rng(0)
    problems = [
        replace(base, weights=rng.permutation(base.weights), center=rng.normal(size=BASIS_SIZE))
        for _ in taus
    ]
    rows = None if is_at_fitted_rows else np.eye(BASIS_SIZE)
    starts = list(map(solve_quadratic, problems, taus, strict=True))
    joint = solve_noncrossing_quadratic(problems[::-1], taus[::-1], starts[::-1], rows)[::-1]
    objective = sum(map(compute_objective, problems, taus, joint, strict=True))
    assert objective > sum(start.objective for start in starts) + 1e-4
    assert objective == pytest.approx(solve_whole_program(problems, taus, rows), rel=1e-7)
    for low, high in pairwise(joint):
        increases = low.residuals - high.residuals if rows is None else high.coef - low.coef
        assert increases.min() >= -1e-9


def test_ordered_starts_are_returned():
    problem, taus = make_problem(0, 300), [0.1, 0.9]
    starts = [solve_quadratic(problem, tau) for tau in taus]
    assert solve_noncrossing_quadratic([problem] * 2, taus, starts, None) == starts


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_fit_is_equivariant_to_units(features, unit):
    problem = make_problem(2, **FEATURES[features])
    scales = np.logspace(-8, 8, BASIS_SIZE)
    rescaled = QuadraticProblem(
        problem.X * scales,
        problem.y * unit,
        problem.weights,
        problem.penalty * np.outer(scales, scales) / unit,
        problem.center * unit / scales,
        problem.levels,
        tuple(penalty / unit for penalty in problem.level_penalties),
        tuple(centers * unit for centers in problem.level_centers),
        *(A if A is None else A * scales for A in (problem.absolute_rows, problem.inequalities)),
    )
    expected = solve_quadratic(problem, 0.3).objective
    assert solve_quadratic(rescaled, 0.3).objective / unit == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("smoothing", [1e14, 1e40])
@pytest.mark.parametrize("kind", ["quadratic", "absolute", "linear"])
def test_infinite_penalty_gives_the_fit_in_its_null_space(smoothing, kind):
    problem = replace(make_problem(3, 200), center=np.zeros(BASIS_SIZE))
    linear = Problem(problem.X @ null_space(CURVATURES), problem.y, problem.weights)
    factor = {"quadratic": smoothing, "absolute": 1, "linear": 0}[kind]
    rows = None if kind == "quadratic" else smoothing * CURVATURES
    solution = solve_quadratic(
        replace(problem, penalty=factor * problem.penalty, absolute_rows=rows), 0.7
    )
    expected = solve_problem(linear, 0.7)
    assert solution.objective == pytest.approx(expected.objective, rel=1e-10)
    np.testing.assert_allclose(solution.residuals, expected.compute_residuals(), atol=1e-7)


def test_infinite_penalty_projects_an_infeasible_center():
    problem = make_problem(3, 200, smoothing=1e24, inequalities=CURVATURES)
    curvatures = CURVATURES @ solve_quadratic(problem, 0.3).coef
    np.testing.assert_allclose(curvatures, np.maximum(CURVATURES @ problem.center, 0), atol=1e-8)


def test_tiny_penalty_gives_the_unpenalised_fit_of_a_rank_deficient_design():
    problem = make_problem(4, 200, smoothing=1e-13)
    expected = solve_problem(Problem(problem.X, problem.y, problem.weights), 0.2)
    duplicated = replace(
        problem,
        X=np.hstack([problem.X, problem.X]),
        penalty=block_diag(problem.penalty, np.eye(BASIS_SIZE)),
        center=np.zeros(2 * BASIS_SIZE),
    )
    solution = solve_quadratic(duplicated, 0.2)
    assert solution.objective == pytest.approx(expected.objective, rel=1e-10)
    np.testing.assert_array_equal(np.flatnonzero(solution.residuals == 0), np.sort(expected.basis))


def test_outlier_magnitude_does_not_change_the_fit():
    problem = make_problem(5, 200)
    is_outlier = np.arange(200) == 0
    near, far = (replace(problem, y=problem.y + size * is_outlier) for size in (1e2, 1e12))
    np.testing.assert_allclose(
        solve_quadratic(far, 0.5).coef, solve_quadratic(near, 0.5).coef, atol=1e-7
    )


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_constant_response_is_interpolated(value):
    problem = replace(make_problem(6), y=np.full(60, value), center=np.zeros(BASIS_SIZE))
    np.testing.assert_allclose(solve_quadratic(problem, 0.2).coef, value, atol=1e-9)


@pytest.mark.parametrize("features", ["plain", "ties", "factor"])
@pytest.mark.parametrize("tau", [0.01, 0.5])
def test_tall_fit_is_optimal_on_all_rows(features, tau, monkeypatch):
    monkeypatch.setattr("qrci._solver.quadratic.solve._MAX_COPIED_CELLS", 0)
    problem = make_problem(7, 20_000, **FEATURES[features])
    weights = 10 ** np.random.default_rng(0).uniform(-3, 3, 20_000)
    distant_start = solve_quadratic(problem, 0.9, tolerance=1e-2)
    for case, start in [(problem, distant_start), (replace(problem, weights=weights), None)]:
        assert_optimality_conditions(case, tau, solve_quadratic(case, tau, start=start))


def test_tall_linear_program_matches_the_linear_solver():
    problem = make_problem(8, 10_000, smoothing=0)
    expected = solve_problem(Problem(problem.X, problem.y, problem.weights), 0.8)
    solution = solve_quadratic(problem, 0.8)
    np.testing.assert_allclose(solution.coef, expected.coef, rtol=1e-10)
    assert_optimality_conditions(problem, 0.8, solution)


def test_tall_design_is_not_copied():
    rng = np.random.default_rng(9)
    X, y = rng.normal(size=(60_000, 60)), rng.normal(size=60_000)
    tracemalloc.start()
    solve_quadratic(QuadraticProblem(X, y, np.ones(len(y)), np.eye(60), np.zeros(60)), 0.1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.75 * X.nbytes


@pytest.mark.parametrize("features", FEATURES)
def test_tolerance_bounds_the_excess_objective(features):
    problem = make_problem(10, 400, **FEATURES[features])
    start = solve_quadratic(replace(problem, penalty=30 * problem.penalty), 0.8, tolerance=1e-2)
    approximate = solve_quadratic(problem, 0.8, start=start, tolerance=1e-4)
    expected = solve_quadratic(problem, 0.8).objective
    assert compute_objective(problem, 0.8, approximate) == pytest.approx(expected, rel=1e-4)


def test_unconverged_fit_raises(monkeypatch):
    monkeypatch.setattr(interior_point, "_MAX_ITERATIONS", 2)
    with pytest.raises(SolverError, match="certified"):
        solve_quadratic(make_problem(11), 0.5)


def test_large_crossed_factor_is_refused():
    with pytest.raises(SizeLimitError, match="2,001 levels in crossed factors"):
        solve_quadratic(make_problem(12, 5000, level_counts=(2001, 2500)), 0.5)
