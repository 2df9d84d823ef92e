"""The noncrossing lasso, against HiGHS on the full joint program."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import STRICT_TOLERANCES, compute_check_loss, make_dummies
from pandas.testing import assert_frame_equal
from scipy import sparse
from scipy.optimize import linprog

from qrci import QuantReg
from qrci.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::qrci.errors.CrossingWarning")


def solve_joint_primal(y, W, taus, weights, lam, rows, R, r):
    """Return the minimum over all taus, ordered at ``rows``, with ``R @ b >= r`` at each."""
    (n, p), K = W.shape, len(taus)
    cost = np.concatenate(
        [np.r_[v, v, t * weights, (1 - t) * weights] for t, v in zip(taus, lam, strict=True)]
    )
    bounds = np.column_stack([np.zeros(len(cost)), np.where(np.isinf(cost), 0, np.inf)])
    coef = np.hstack([np.eye(p), -np.eye(p), np.zeros((p, 2 * n))])
    identity = sparse.eye_array(K)
    differences = sparse.csr_array(np.diff(np.eye(K)[np.argsort(taus)], axis=0))
    A = sparse.vstack([sparse.kron(differences, rows @ coef), sparse.kron(identity, R @ coef)])
    targets = np.append(np.zeros((K - 1) * len(rows)), np.tile(r, K))
    fit_rows = sparse.kron(identity, np.hstack([W, -W, np.eye(n), -np.eye(n)]))
    cost[np.isinf(cost)] = 0
    return linprog(
        cost, -A, -targets, fit_rows, np.tile(y, K), bounds, options=STRICT_TOLERANCES
    ).fun


def draw_data(rng, kind):
    n, p = {"wide": (30, 70), "sparse": (60, 130), "tall": (400, 4)}.get(kind, (50, 6))
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < (0.08 if kind == "sparse" else 1))
    y = X[:, :3].sum(axis=1) + rng.normal(size=n) * np.exp(X[:, 1] / 2)
    if kind == "tied":
        X, y = X.round(), y.round()
    if kind != "absorbed" and rng.random() < 0.7:
        X[:, 0] = 1
    return y, X


def check_joint_fit(seed, kind):
    """Assert that a random fit is optimal and ordered. Return whether the order changed it."""
    rng = np.random.default_rng(seed)
    y, X = draw_data(rng, kind)
    n, p = X.shape
    weights = rng.uniform(0.5, 2, n) if rng.random() < 0.5 else np.ones(n)
    levels = rng.integers(3, size=(n, rng.integers(1, 3))) if kind == "absorbed" else None
    model = QuantReg(
        y, sparse.csr_array(X) if kind == "sparse" else X, weights=weights, absorb=levels
    )
    taus = rng.choice([0.05, 0.1, 0.45, 0.48, 0.5, 0.55, 0.9], rng.integers(2, 5), replace=False)
    R, r = [
        (np.empty((0, p)), np.empty(0)),
        (np.eye(p)[1:], np.zeros(p - 1)),
        (np.vstack([np.eye(p)[3], -np.ones(p), np.ones(p)]), np.array([0.2, -1, 1])),
    ][rng.integers(3)]
    options = {"constraints": (R, r) if len(r) else None, "alpha": rng.choice([0.005, 0.03, 0.15])}
    if kind == "tuned":
        options |= {"alpha": "cv", "cv": 3, "penalty_weights": None if len(r) else "adaptive"}
    new = 2 * rng.normal(size=(8, p)) if levels is None and rng.random() < 0.3 else None
    result = model.fit_regularized(taus, noncrossing=True if new is None else new, **options)

    W = X if levels is None else np.hstack([X, make_dummies(*levels.T)])
    padding = (0, 0), (0, W.shape[1] - p)
    taus, coef = np.array(result.taus), result.params.to_numpy().T
    lam = weights.sum() * (result.penalties * result.alpha).to_numpy().T
    rows = W if new is None else new
    expected = solve_joint_primal(
        y, W, taus, weights, np.pad(lam, padding), rows, np.pad(R, padding), r
    )
    fitted = np.asarray(result.predict(X, absorb=levels)).T
    loss = sum(
        compute_check_loss(y, values[:, None], np.ones(1), tau, weights)
        for values, tau in zip(fitted, taus, strict=True)
    )
    assert_allclose(loss + lam[coef != 0] @ np.abs(coef[coef != 0]), expected, 1e-9)
    assert_allclose(weights.sum() * result.objective.sum(), expected, 1e-9)
    ordered = (fitted if new is None else coef @ new.T)[np.argsort(taus)]
    assert np.diff(ordered, axis=0).min() > -1e-10
    assert (coef @ R.T >= r - 1e-10).all()
    assert (np.abs(coef[(coef != 0) & (lam > 0)]) > 1e-11).all()
    return not result.params.equals(model.fit_regularized(taus, **options).params)


@pytest.mark.parametrize("kind", ["dense", "tied", "wide", "sparse", "tall", "absorbed", "tuned"])
def test_joint_fit_matches_highs(kind):
    assert sum(check_joint_fit(seed, kind) for seed in range(6)) >= 2


def test_order_affects_only_the_final_fits():
    y, X = draw_data(np.random.default_rng(0), "dense")
    separate, joint = (
        QuantReg(y, X).fit_regularized([0.45, 0.5], cv=3, noncrossing=flag)
        for flag in (False, True)
    )
    assert not joint.params.equals(separate.params)
    assert_array_equal(joint[0.5].params, joint.params[0.5])
    assert_array_equal(joint.alpha, separate.alpha)
    assert_frame_equal(joint.path, separate.path)
    assert_frame_equal(joint[0.5].criterion, separate[0.5].criterion)
    assert_frame_equal(joint.prediction_interval(X, 0.2), separate.prediction_interval(X, 0.2))
    assert set(joint[0.5].selected) <= set(joint[0.5].refit().params.index)


def test_single_tau_raises():
    model = QuantReg(*draw_data(np.random.default_rng(0), "dense"))
    with pytest.raises(InputError, match="at least two taus"):
        model.fit_regularized(0.5, noncrossing=True)
