"""One degenerate problem through the solver and every kernel, against HiGHS on the whole of it."""

from functools import partial
from unittest.mock import patch

import hard_cases
import numpy as np
from numpy.testing import assert_allclose
from oracles import (
    compute_check_loss,
    make_degenerate_panel,
    make_degenerate_problem,
    make_dummies,
    solve_constrained_lp,
    solve_full_lp,
    solve_lasso_lp,
)
from scipy.linalg import null_space

from qrci import QuantReg
from qrci._solver import Problem, solve_problem
from qrci._solver.refit.censored_process import GRID, CensoredProcess
from qrci._solver.refit.refitters import NormalizedDesign, Refitter
from qrci._solver.status import SINGULAR, SOLVED, UNBOUNDED
from qrci.errors import InputError
from qrci.inference import MCMB, Fit
from qrci.qmet._adaptive import AdaptiveResampler, read_all_predictors
from qrci.qmet._fits import MarginalFitter, build_predictor_pairs, scan_block
from qrci.qmet._inputs import prepare_inputs


def check(seed):
    y, X, tau, weights = make_degenerate_problem(seed)
    (n, p), rng = X.shape, np.random.default_rng(seed)
    w = np.ones(n) if weights is None else weights
    tolerance = 1e-7 * (1 + w @ np.abs(y))
    solution = solve_problem(problem := Problem(X, y, weights), tau)
    assert (
        abs(compute_check_loss(y, X, solution.coef, tau, w) - solve_full_lp(y, X, tau, w)[0])
        < tolerance
    )
    dual = solution.compute_dual()
    assert np.abs((w * dual) @ X).max() < 1e-7 * (1 + w @ np.abs(X)).max()
    assert abs((w * dual) @ y - solution.objective) < tolerance

    counts, term = np.ones(n), None
    if seed % 3 == 0:
        counts = rng.multinomial(n, np.full(n, 1 / n)).astype(float)
    elif seed % 3 == 1:
        term = (w * (tau - (rng.random(n) < tau))) @ X
    else:
        term = (w * dual * rng.choice([-0.6, 1.6], n)) @ X
    refitter = Refitter(NormalizedDesign(problem), solution.compute_residuals(), tau)
    refits = refitter.solve_refits(
        counts[None], None if term is None else problem.design.whiten(term[None])
    )
    best = solve_full_lp(y, X, tau, w * counts, term)[0]
    if np.linalg.matrix_rank(X[counts > 0]) < p:
        assert refits.status[0] == SINGULAR
    elif best == -np.inf:
        assert refits.status[0] == UNBOUNDED
    else:
        assert refits.status[0] == SOLVED
        coef = solution.coef + problem.design.to_coefficients(refits.step[0])
        assert abs(compute_check_loss(y, X, coef, tau, w * counts, term) - best) < tolerance

    if n > p + 4 and np.ptp(X[:, -1]) > 0 and seed % 4 == 0:
        assert np.isfinite(MCMB(n_boot=5).compute(Fit(problem, (solution,))).draws).all()
        candidates = prepare_inputs(y, X, None, None, "raise").candidates
        fitter, block = MarginalFitter(y, candidates, tau), read_all_predictors(candidates)
        [scan] = scan_block([fitter], True, range(p))
        line = solve_full_lp(y, np.column_stack([np.ones(n), X[:, -1]]), tau)[0]
        assert (
            abs(fitter.null_solution.objective - scan.gains[-1] * fitter.residual_scale - line)
            < tolerance
        )
        gains = fitter.fit_predictors(block, counts[None], build_predictor_pairs(block))[1]
        [chosen], _ = AdaptiveResampler(fitter, block, np.ones(n), scan).select_predictors(
            counts[None]
        )
        assert gains[chosen] >= gains.max() - 1e-7


def check_tall(seed):
    """Rows enough for a band, with ties, repeats and odd rows that a probe of them would miss.

    HiGHS is too slow on so many. A feasible dual whose value equals the loss proves the optimum.
    """
    rng = np.random.default_rng(seed)
    n, p, tau = rng.integers(2000, 12_000), rng.integers(1, 7), rng.choice([0.05, 0.25, 0.5, 0.9])
    X = rng.integers(0, rng.choice([2, 3, 1000]), (n, p)).astype(float)
    X[:, 0] = 1
    odd = 2 * rng.integers(n // 2, size=rng.integers(4)) + 1
    X[odd, 1:] *= rng.choice([3, 10, 1000])
    y = np.round(X @ rng.integers(-1, 2, p) + rng.standard_t(3, n) * rng.choice([0.5, 1, 100]))
    if seed % 3 == 0:
        y = y.clip(*np.quantile(y, rng.choice([0, 0.3]) + np.array([0, 0.7])))
    solution = solve_problem(Problem(X, y), tau)
    dual = solution.compute_dual()
    assert tau - 1 <= dual.min() <= dual.max() <= tau
    assert (np.abs(dual @ X) < 1e-9 * np.abs(X).sum(axis=0)).all()
    assert abs(dual @ y - compute_check_loss(y, X, solution.coef, tau)) < 1e-9 * (
        1 + np.abs(y).sum()
    )


def check_panel(seed):
    y, X, factors, tau, weights = make_degenerate_panel(seed)
    w, W = np.ones(len(y)) if weights is None else weights, np.hstack([X, make_dummies(*factors.T)])
    result = QuantReg(y, X, absorb=factors, weights=weights).fit(tau)
    coef = np.concatenate([result.params, *result.fixed_effects.values()])
    tolerance = 1e-9 * (1 + w @ np.abs(y))
    assert abs(compute_check_loss(y, W, coef, tau, w) - solve_full_lp(y, W, tau, w)[0]) < tolerance
    dual = result.rank_scores.to_numpy()
    assert np.abs((w * dual) @ W).max() < 1e-8 * (1 + w @ np.abs(W)).max()
    assert abs((w * dual) @ y - result.objective) < tolerance
    rank = np.linalg.matrix_rank(W)
    assert result.df_resid == len(y) - rank
    assert np.linalg.matrix_rank(W[result.resid == 0]) == rank


def penalized_loss(fit, y, X, weights=None, coef=None):
    """The summed loss and penalty of a lasso, and each column's penalty on that scale."""
    w, coef = np.ones(len(y)) if weights is None else weights, fit.params if coef is None else coef
    lam = fit.alpha * w.sum() * fit.penalties.replace(np.inf, 1e3).to_numpy()
    lam = np.pad(lam, (0, len(coef) - len(lam)))
    return compute_check_loss(y, X, np.asarray(coef), fit.tau, w) + lam @ np.abs(coef), lam


def check_lasso(seed):
    (y, X, tau, weights), rng = make_degenerate_problem(seed), np.random.default_rng(seed)
    if len(y) < 300 and seed % 2:
        X = np.hstack([X, rng.integers(0, 3, (len(y), rng.integers(1, 80))), X[:, -1:]])
    model = QuantReg(y, X, weights=weights, collinear="keep")
    fit = model.fit_regularized(tau, rng.choice([0.2, 0.03, 1e-3]), standardize=seed % 3 > 0)
    found, lam = penalized_loss(fit, y, X, weights)
    assert_allclose(found, solve_lasso_lp(y, X, tau, lam, weights), 1e-9, 1e-9)
    assert (fit.params[fit.selected].abs() > 1e-11).all()


def check_constraints(seed):
    (y, X, tau, weights), rng = make_degenerate_problem(seed), np.random.default_rng(seed)
    R, r = rng.integers(-1, 3, (4, X.shape[1])), rng.integers(-2, 3, 4)
    R[~R.any(axis=1), 0] = 1
    at_least, equal = (R[: 1 + seed % 3], r[: 1 + seed % 3]), (R[3:], r[3:]) if seed % 2 else None
    constraints = [at_least, (*equal, "=")] if equal else at_least
    if seed % 5 == 0:
        at_least = equal = constraints = None
    rows = [None, X, 3 * X[:5] - 1][rng.integers(3 if len(y) < 500 else 1)]
    taus = [tau] if rows is None else list({tau, 0.3, 0.35, 0.52, 0.6})
    best = solve_constrained_lp(y, X, taus, weights, at_least, equal, rows)
    model = QuantReg(y, X, weights=weights)
    try:
        # Half of the problems are treated as tall ones.
        with patch("qrci._solver.constraints._MIN_ACTIVE_SET_ROWS", rng.choice([0, np.inf])):
            path = model.fit(taus, constraints=constraints, noncrossing=rows)
    except InputError as error:
        found = None if "infeasible" in str(error) else error
        assert found is best is None
        return
    b = path.params.sort_index(axis=1).to_numpy()
    w = 1 if weights is None else weights
    assert_allclose(
        sum(map(partial(compute_check_loss, y, X, weights=w), b.T, sorted(taus), strict=True)),
        best,
        1e-9,
        1e-9,
    )
    assert at_least is None or (at_least[0] @ b - at_least[1][:, None]).min() > -1e-10
    assert equal is None or np.abs(equal[0] @ b - equal[1]).max() < 1e-10
    assert rows is None or np.diff(rows @ b).min() > -1e-10


def check_panel_terms(seed):
    y, X, factors, tau, weights = make_degenerate_panel(seed)
    if not (p := X.shape[1]):
        return
    W, model = (
        np.hstack([X, make_dummies(*factors.T)]),
        QuantReg(y, X, absorb=factors, weights=weights),
    )
    fit = model.fit_regularized(tau, 0.02)
    coef = np.concatenate([fit.params, *fit.fixed_effects.values()])
    found, lam = penalized_loss(fit, y, W, weights, coef)
    assert_allclose(found, solve_lasso_lp(y, W, tau, lam, weights), 1e-9, 1e-9)
    R, r = np.tril(np.ones((p, W.shape[1]))), np.ones(p)
    best = solve_constrained_lp(y, W, [tau], weights, (R, r))
    assert_allclose(model.fit(tau, constraints=(R[:, :p], r)).objective, best, 1e-9, 1e-9)


def check_groups(seed):
    (y, X, tau, weights), rng = make_degenerate_problem(seed), np.random.default_rng(seed)
    key, w = rng.geometric(0.4, len(y)), np.ones(len(y)) if weights is None else weights
    fits = QuantReg(y, X, weights=weights, by=key).fit(tau)
    for g in fits:
        own = key == g
        if not X[own].any():
            assert fits.params.loc[g].isna().all()
            continue
        assert_allclose(
            fits.objective[g], solve_full_lp(y[own], X[own], tau, w[own])[0], 1e-9, 1e-9
        )
        r = fits.resid[own]
        assert_allclose((w[own] * r) @ (tau - (r < 0)), fits.objective[g], 1e-9, 1e-9)
        is_decided = np.abs(null_space(X[own], 1e-11)).max(axis=1, initial=0) < 1e-9
        assert fits.params.loc[g].notna().tolist() == is_decided.tolist()
        assert (g in fits.reasons) != is_decided.all()
        if is_decided.all():
            alone = QuantReg(y[own], X[own], weights=None if weights is None else w[own]).fit(tau)
            assert_allclose(fits.params.loc[g], alone.params, 1e-8, 1e-9)


def check_hard_cases(seed):
    excess = {
        case.name: hard_cases.excess_loss(
            case, QuantReg(case.y, case.X, weights=case.weights).fit(case.tau).params
        )
        for case in hard_cases.cases(seed)
    }
    assert len(excess) == 51
    assert {name: e for name, e in excess.items() if not e <= hard_cases.TOLERANCE} == {}


def check_censored(seed):
    """Steps of the censored process minimise their programs, and it stops at an unbounded one."""
    y, X, _, weights = make_degenerate_problem(seed)
    rng, w = np.random.default_rng(seed), np.ones(len(y)) if weights is None else weights
    is_event = rng.random(len(y)) < 0.75
    if np.linalg.matrix_rank(X[is_event]) < X.shape[1]:
        return
    [coef] = CensoredProcess(Problem(X, y, weights), is_event).solve_taus(GRID, w[None])
    solved_count = np.count_nonzero(~np.isnan(coef[:, 0]))
    is_at_risk = np.vstack([np.ones(len(y)), y >= coef @ X.T - 1e-10]) * ~is_event
    measures = np.diff(1 / (1 - GRID), prepend=1)
    for k in {*rng.integers(solved_count + 1, size=2), solved_count} - {len(GRID)}:
        integral = measures[:k] @ (is_at_risk[:k] + is_at_risk[1 : k + 1]) / 2
        linear = -(1 - GRID[k]) * (w * (integral + measures[k] * is_at_risk[k])) @ X
        events = y[is_event], X[is_event]
        expected = solve_full_lp(*events, GRID[k], w[is_event], linear)[0]
        loss = compute_check_loss(*events, coef[k], GRID[k], w[is_event], linear)
        assert_allclose(loss if k < solved_count else -np.inf, expected, rtol=1e-7, atol=1e-7)
