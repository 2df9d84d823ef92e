import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from degeneracy import check_hard_cases
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import compute_check_loss, make_degenerate_problem, make_linear_data, solve_full_lp
from threadpoolctl import threadpool_info, threadpool_limits

from qrci import QuantReg, errors
from qrci._solver import Problem, highs
from qrci._solver.dense.vertex import Vertex

seeds = st.integers(0, 2**32)


def test_hard_cases_are_exact():
    # The 80-digit optima take half a minute, so further seeds are in the stress test.
    check_hard_cases(0)


@pytest.mark.parametrize(("n", "p", "tau"), [(700, 4, 0.3), (6000, 8, 0.5), (9000, 3, 0.02)])
def test_reduced_solve_matches_highs_on_full_problem(n, p, tau):
    y, X = make_linear_data(n, p, heteroscedastic=True)
    X[:, 1] = np.arange(n) % 400 == 0
    weights = np.random.default_rng(1).lognormal(size=n)
    result = QuantReg(y, X, weights=weights).fit(tau)
    objective, coef = solve_full_lp(y, X, tau, weights)
    assert_allclose(result.params, coef, rtol=1e-7)
    assert_allclose(result.objective, objective, rtol=1e-10)


@given(seeds)
def test_rank_scores_satisfy_the_subgradient_condition(seed):
    y, X, tau, weights = make_degenerate_problem(seed)
    result = QuantReg(y, X, weights=weights).fit(tau)
    d, r, w = result.rank_scores, result.resid, 1 if weights is None else weights
    assert_allclose(r, y - X @ result.params, atol=1e-12)
    assert (r == 0).sum() >= X.shape[1]
    assert_allclose(d[r > 0], tau)
    assert_allclose(d[r < 0], tau - 1)
    assert d.between(tau - 1 - 1e-12, tau + 1e-12).all()
    assert_allclose((w * d) @ X, 0, atol=1e-6)


@given(seeds, st.sampled_from([1e-9, 3.0, 1e9]))
def test_tie_break_is_invariant_to_scale_and_row_order(seed, scale):
    y, X, tau, weights = make_degenerate_problem(seed)
    rng = np.random.default_rng(seed)
    order, column_scales = rng.permutation(len(y)), rng.choice([1e-9, 1, 1e9], X.shape[1])
    original = QuantReg(y, X, weights=weights).fit(tau)
    permuted_weights = None if weights is None else weights[order] * scale
    transformed = QuantReg(
        y[order] * scale, X[order] * column_scales, weights=permuted_weights
    ).fit(tau)
    assert_allclose(transformed.params * column_scales / scale, original.params, atol=1e-8)
    assert original.is_unique == transformed.is_unique


@given(seeds)
def test_fit_is_equivariant_to_reflection_shift_and_reparametrization(seed):
    y, X = make_linear_data(80, 3, seed)
    rng = np.random.default_rng(seed)
    shift, A, tau = (
        rng.normal(size=3),
        np.eye(3) + rng.uniform(0, 0.3, (3, 3)),
        rng.uniform(0.1, 0.9),
    )
    coef = QuantReg(y, X).fit(tau).params
    assert_allclose(QuantReg(-y, X).fit(1 - tau).params, -coef, atol=1e-10)
    assert_allclose(QuantReg(y + X @ shift, X).fit(tau).params, coef + shift, atol=1e-10)
    assert_allclose(A @ QuantReg(y, X @ A).fit(tau).params, coef, atol=1e-10)


@given(seeds)
def test_is_unique_matches_perturbed_full_problem(seed):
    y, X, tau, weights = make_degenerate_problem(seed)
    result, w = QuantReg(y, X, weights=weights).fit(tau), 1 if weights is None else weights
    perturbation = 1e-4 * np.random.default_rng(seed).normal(size=X.shape[1])
    perturbed_coefs = [
        solve_full_lp(y, X, tau, weights, sign * perturbation)[1] for sign in (-1, 1)
    ]
    optimal_coefs = [
        b
        for b in perturbed_coefs
        if b is not None and compute_check_loss(y, X, b, tau, w) < result.objective + 1e-9
    ]
    assert result.is_unique == all(np.allclose(b, result.params, atol=1e-7) for b in optimal_coefs)


@given(seeds, st.sampled_from(["int16", "float32", "Int64", "Float64", "object"]))
def test_freq_weights_match_repeated_rows_for_any_numeric_dtype(seed, dtype):
    y, X, tau, _ = make_degenerate_problem(seed)
    y, X = np.round(10 * y).clip(-999, 999), np.round(10 * X)
    counts = np.random.default_rng(seed).integers(1, 4, len(y))
    if np.linalg.matrix_rank(X) < X.shape[1]:
        return
    typed = QuantReg(pd.Series(y).astype(dtype), pd.DataFrame(X).astype(dtype), freq_weights=counts)
    repeated = QuantReg(y.repeat(counts), X.repeat(counts, axis=0))
    assert_allclose(typed.fit(tau).params, repeated.fit(tau).params, atol=1e-9)


def test_path_matches_separate_fits():
    model, taus = (
        QuantReg(*make_linear_data(4000, 4, heteroscedastic=True)),
        [0.9, 0.02, 0.5, 0.52, 0.3],
    )
    path = model.fit(taus)
    assert list(path.params.columns) == taus
    for tau in taus:
        assert_allclose(path[tau].params, model.fit(tau).params, rtol=1e-12)


def test_suboptimal_highs_basis_raises_solver_error(monkeypatch):
    def skip_pivots(A, cost, offset, tau):
        return np.arange(A.shape[1]), np.full(sum(A.shape), tau)

    monkeypatch.setattr(highs, "pivot_from_basis", skip_pivots)
    with pytest.raises(errors.SolverError, match="certified"):
        QuantReg(*make_linear_data(100, 3)).fit()


def test_precise_residuals_have_20_more_bits_than_float64():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 12)) * np.geomspace(1e-6, 1e9, 12)
    y = X @ (rng.normal(size=12) / np.geomspace(1e-6, 1e6, 12))
    problem, basis = Problem(X, y), np.arange(12)
    vertex = Vertex(problem, basis, problem.design.get_conditioned_rows(basis))
    assert vertex.refine_coef()
    expected = [
        float(
            Fraction(v)
            - sum(Fraction(a) * Fraction(b) for a, b in zip(x, vertex.coef, strict=True))
        )
        for v, x in zip(y, X, strict=True)
    ]
    absolute_errors = np.abs(vertex.compute_precise_residuals(np.arange(40)) - expected)
    assert (absolute_errors < 2.0**-73 * (np.abs(X) @ np.abs(vertex.coef))).all()


@pytest.mark.parametrize("order", ["C", "F"])
def test_threaded_fit_is_optimal_and_restores_blas_threads(order):
    (y, X), weights = make_linear_data(200_000, 9, heteroscedastic=True), np.linspace(1, 3, 200_000)
    with threadpool_limits(2, "blas"):
        initial_threads = threadpool_info()
        result = QuantReg(y, np.asarray(X, order=order), weights=weights).fit(0.8)
        assert threadpool_info() == initial_threads
    r = y - X @ result.params.to_numpy()
    basis, psi = np.argsort(np.abs(r))[:9], weights * (0.8 - (r < 0))
    psi[basis] = 0
    dual = np.linalg.solve(X[basis].T, -psi @ X) / weights[basis]
    assert np.abs(r[basis]).max() < 1e-12
    assert -0.2 < dual.min() < dual.max() < 0.8
    X[-1, 3] = np.inf
    with pytest.raises(errors.InputError, match="'x3' is infinite in 1 of"):
        QuantReg(y, X)


@pytest.mark.parametrize("p", [3, 10])
def test_peak_memory_is_at_most_twice_the_design(p):
    y, X = make_linear_data(1_000_000, p)
    tracemalloc.start()
    QuantReg(y, X).fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= 2 * X.nbytes


def test_zero_rows_with_small_residuals_do_not_change_fit():
    y, X = make_linear_data(30_000, 4)
    is_zero = np.random.default_rng(0).random(len(y)) < 0.3
    X[is_zero], y[is_zero] = 0, y[is_zero] / 1000
    expected = QuantReg(y[~is_zero], X[~is_zero]).fit(0.999)
    assert_allclose(QuantReg(y, X).fit(0.999).params, expected.params)


@pytest.mark.parametrize("seed", [23, 100, 115])
def test_perfect_fit_is_recovered_from_basis_with_tiny_weights(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(3000), rng.random(3000) < 0.5])
    result = QuantReg(X @ [1, 2] * 0.1, X, weights=np.exp(5 * rng.normal(size=3000))).fit(0.01)
    assert_allclose(result.params, [0.1, 0.2])
