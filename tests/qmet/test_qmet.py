import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from qrci import QuantReg, errors, qmet
from qrci._solver.kernels import marginal
from qrci.qmet import _adaptive
from qrci.qmet._fits import MarginalFitter, scan_block
from qrci.qmet._inputs import prepare_inputs


def draw_null_data(p=30, seed=0, n=200):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=n)
    X = (rng.normal(size=(n, p)) + rng.normal(size=(n, 1))) / 2**0.5
    return y, X.clip(-2, 2)


def fit_with_intercept(y, *columns, tau=0.5):
    return QuantReg(y, np.column_stack([np.ones(len(y)), *columns])).fit(tau)


@pytest.mark.parametrize("given", [None, [2, 3]])
def test_marginal_fit_matches_quantreg(given):
    y, X = draw_null_data(8)
    X = X * np.geomspace(1e-9, 1e9, 8) + np.geomspace(1e-8, 1e10, 8)
    for k, row in qmet.marginal_fit(y, X, 0.3, given=given).iterrows():
        result = fit_with_intercept(y, X[:, k], X[:, given or []], tau=0.3)
        (intercept, slope, *_), se = result.params, result.infer("nid").bse.iloc[1]
        assert_allclose(row, [intercept, slope, se, slope / se, result.objective], rtol=1e-7)


@pytest.mark.parametrize("tau", [0.5, 0.9])
def test_marginal_losses_are_exact_with_ties_and_binary_columns(tau):
    y, X = draw_null_data(40)
    y, X = np.round(2 * y + X[:, 0]), np.hstack([np.linspace(0, 1.9, 40) < X, np.round(X)])
    expected = [fit_with_intercept(y, x, tau=tau).objective for x in X.T]
    assert_allclose(qmet.marginal_fit(y, X, tau, se=False)["loss"], expected, rtol=1e-12)


def build_resampler(y, X, tau):
    candidates = prepare_inputs(y, X, None, None, "raise").candidates
    fitter = MarginalFitter(y, candidates, tau)
    [scan] = scan_block([fitter], True, range(X.shape[1]))
    return _adaptive.AdaptiveResampler(
        fitter, _adaptive.read_all_predictors(candidates), np.ones(len(y)), scan
    )


@pytest.mark.parametrize("is_tied", [False, True])
def test_pruned_selection_matches_exhaustive_selection(monkeypatch, is_tied):
    y, X = draw_null_data(150)
    resampler = (
        build_resampler(np.round(2 * y), 1.0 * (X > 1.3), 0.7)
        if is_tied
        else build_resampler(y, X, 0.7)
    )
    counts = np.random.default_rng(0).multinomial(200, np.full(200, 1 / 200), 200).astype(float)
    pruned = resampler.select_predictors(counts)
    monkeypatch.setattr(marginal, "compute_gain_bounds", lambda *args: None)
    for actual, expected in zip(pruned, resampler.select_predictors(counts), strict=True):
        assert_array_equal(actual, expected)


def test_replicate_statistic_matches_frequency_weighted_quantreg():
    y, X = draw_null_data(12)
    counts = np.random.default_rng(1).multinomial(200, np.full(200, 1 / 200), 1).astype(float)
    fits = [QuantReg(y, np.c_[np.ones(200), x], freq_weights=counts[0]).fit() for x in X.T]
    best_fit = min(fits, key=lambda fit: fit.objective)
    assert_allclose(
        build_resampler(y, X, 0.5).compute_replicates(counts).uncentered,
        best_fit.infer("nid").tvalues.iloc[1] ** 2,
    )


def test_statistic_is_selected_t_value_with_positive_pvalue():
    y, X = draw_null_data()
    y = y - 3 * X[:, 4]
    test = qmet.marginal_test(y, X, n_boot=99)
    assert (test.selected, test.method, test.pvalue) == (4, "adaptive", 0.01)
    assert_allclose(test.statistic, fit_with_intercept(y, X[:, 4]).infer("nid").tvalues.iloc[1])
    two_taus = qmet.marginal_test(y, X, [0.4, 0.5], n_boot=9)
    assert_allclose(
        two_taus.statistic, test.statistic**2 + qmet.marginal_test(y, X, 0.4).statistic ** 2
    )
    assert 0 < qmet.marginal_test(y - 300 * X[:, 4], X, method="bonferroni").pvalue < 1e-100
    assert pickle.loads(pickle.dumps(test)).summary().as_text() == str(test)


@pytest.mark.parametrize("method", ["adaptive", "score", "bonferroni", "aov"])
def test_result_is_invariant_to_scale_container_and_n_jobs(method):
    y, X = draw_null_data(20)
    y, X = y + 0.2 * X[:, 3], X * (np.abs(X) > 0.3)
    expected = qmet.marginal_test(y, X, method=method, n_jobs=1)
    scales = np.geomspace(1e-9, 1e9, 20) * (-1) ** np.arange(20)
    for container in (
        X * scales,
        scipy.sparse.csr_matrix(X),
        pl.DataFrame(X),
        pd.DataFrame(X).convert_dtypes(),
    ):
        actual = qmet.marginal_test(1e6 * y + 5, container, method=method, n_jobs=2)
        assert_allclose(
            [actual.pvalue, abs(actual.statistic)], [expected.pvalue, abs(expected.statistic)]
        )


def test_aov_matches_joint_rank_test():
    y, X = draw_null_data(5)
    joint = fit_with_intercept(y, X).rank_test([f"x{j}" for j in range(1, 6)])
    assert_allclose(qmet.marginal_test(y, X, method="aov").pvalue, joint.pvalue)


def test_bonferroni_matches_adjusted_min_nid_pvalue():
    y, X = draw_null_data(5)
    min_pvalue = min(
        fit_with_intercept(y + X[:, 0] / 4, x).infer("nid").pvalues.iloc[1] for x in X.T
    )
    assert_allclose(
        qmet.marginal_test(y + X[:, 0] / 4, X, method="bonferroni").pvalue, 5 * min_pvalue
    )


def test_cpb_warns_and_overrejects():
    with pytest.warns(errors.InferenceWarning, match="invalid"):
        tests = [
            qmet.marginal_test(*draw_null_data(50, s), method="cpb", n_boot=99) for s in range(60)
        ]
    assert np.mean([test.pvalue <= 0.05 for test in tests]) > 0.2


def test_double_bootstrap_matches_fixed_c_from_its_grid():
    y, X = draw_null_data(10)
    test = qmet.marginal_test(y, X, c="double", n_boot=199)
    assert test.c in range(8, 16)
    assert test.pvalue == qmet.marginal_test(y, X, c=test.c, n_boot=199).pvalue


def test_auto_reason_is_independent_of_association():
    y, X = draw_null_data()
    for response, predictors, tau, expected_reason in [
        (y, X, 0.9, "tail has 20 rows"),
        (np.round(y), X, 0.5, "ties"),
        (y, X > 1.5, 0.5, "rare values"),
        (y, X > 0, 0.5, "few distinct"),
        (y, np.exp(2 * X), 0.5, "leverage"),
    ]:
        test = qmet.marginal_test(response, predictors, tau, n_boot=9)
        assert (test.method, expected_reason in test.reason) == ("score", True)
        associated = np.sort(response)[np.argsort(np.argsort(X[:, 0]))]
        assert qmet.marginal_test(associated, predictors, tau, n_boot=9).reason == test.reason


@pytest.mark.parametrize("design", ["case 1", "case 4 by score", "rare indicators"])
def test_null_rejection_rate_is_near_alpha(design):
    def is_rejected(seed):
        y, X = draw_null_data(20, seed)
        y = y * (1 + 0.45 * X[:, 0]) if design != "case 1" else y
        X, method = X > 1.6 if "rare" in design else X, "score" if "score" in design else "auto"
        return qmet.marginal_test(y, X, method=method, n_boot=99, rng=seed, n_jobs=1).pvalue <= 0.05

    assert 0.025 < np.mean([is_rejected(seed) for seed in range(2000)]) <= 0.07


@pytest.mark.filterwarnings("ignore:method='adaptive' does not hold its level")
@pytest.mark.parametrize("method", ["auto", "adaptive"])
@pytest.mark.parametrize("basis", [2, "spline", lambda x: np.abs(x)])
def test_basis_detects_nonlinear_effect(basis, method):
    y, X = draw_null_data(10)
    X[:, 9] = X[:, 9] > 0
    test = qmet.marginal_test(y + X[:, 2] ** 2, X, basis=basis, method=method, n_boot=99)
    assert (test.selected, test.pvalue) == (2, 0.01)


def test_given_detects_predictor_masked_by_correlation():
    y, X = draw_null_data(20)
    y, frame = y + 2 * X[:, 0] - X[:, 1], pd.DataFrame(X).add_prefix("g")
    assert qmet.marginal_test(y, frame).table.index[-1] == "g1"
    by_name = qmet.marginal_test(y, frame, given="g0")
    by_value = qmet.marginal_test(y, frame, given=frame.g0)
    assert (
        (by_name.selected, by_name.pvalue) == (by_value.selected, by_value.pvalue) == ("g1", 0.001)
    )
    assert by_value.set_aside == ["g0"]


def test_constant_column_is_excluded_and_first_duplicate_is_selected():
    y, X = draw_null_data(3)
    y, X = y + X[:, 1], np.column_stack([np.full(200, 0.1), X, -3 * X[:, 1]])
    test = qmet.marginal_test(y, X)
    assert (test.selected, test.set_aside) == (2, [0])
    assert "Excluded as constant: 0" in str(test)
    with pytest.warns(errors.InferenceWarning, match="constant predictors 0"):
        assert qmet.marginal_fit(y, X).loc[0].isna().all()


def test_invalid_input_raises_descriptive_error():
    y, X = draw_null_data(5)
    incomplete, infinite = X.copy(), X.copy()
    incomplete[3, 2], infinite[3, 4] = np.nan, np.inf
    for args, options, message in [
        ((y, incomplete), {}, "column 2 of X"),
        ((y, scipy.sparse.csc_array(incomplete)), {}, "column 2 of X"),
        ((y, infinite), {}, "4 is infinite"),
        ((y[1:], X), {}, "y has 199, X has 200"),
        ((y, np.ones((200, 3))), {}, "constant"),
        ((0 * y, X), {}, "no residual variation"),
        ((y, X), {"given": ["age"]}, "'age', not a column"),
        ((y, X), {"given": np.ones(200)}, "collinear"),
        ((y, X), {"method": "scor"}, "Did you mean 'score'"),
        ((y, X), {"c": -1}, "Unknown c"),
        ((y[:6], X[:6]), {"method": "aov"}, "more rows than columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            qmet.marginal_test(*args, **options)
    with pytest.raises(TypeError, match="c is an option"):
        qmet.marginal_test(y, X, method="score", c=5)
    dropped = qmet.marginal_test(y, incomplete, missing="drop")
    assert dropped.pvalue == qmet.marginal_test(np.delete(y, 3), np.delete(X, 3, 0)).pvalue


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_collinear_covariates_are_named_as_in_quantreg(dtype):
    y, X = draw_null_data(5)
    parts = np.exp(X[:, :3]).astype(dtype)
    given = pd.DataFrame(parts / parts.sum(axis=1, keepdims=True), columns=list("abc"))
    with pytest.raises(errors.CollinearityError, match="'c'"):
        QuantReg.from_formula("y ~ a + b + c", given.assign(y=y))
    with pytest.raises(errors.CollinearityError, match=r"given\['c'\]"):
        qmet.marginal_test(y, X, given=given)


def test_level_only_in_dropped_rows_gets_no_dummy():
    y, X = draw_null_data(5)
    y[0], site = np.nan, np.array(["a", *np.resize(["b", "c"], 199)])
    actual = qmet.marginal_fit(y, X, given=site, missing="drop")
    pd.testing.assert_frame_equal(actual, qmet.marginal_fit(y[1:], X[1:], given=site[1:] == "c"))


def test_infinite_new_covariate_warns_and_predicts_nan():
    y, X = draw_null_data(5)
    selection = qmet.forward_select(y, X, given=[2], n_steps=1, n_boot=9)
    X[1, 2] = np.inf
    with pytest.warns(errors.PredictionWarning, match=r"given\[2\]") as caught:
        assert selection.predict(X[:3]).isna().tolist() == [False, True, False]
    assert len(caught) == 1


@pytest.mark.parametrize("function", [qmet.marginal_fit, qmet.marginal_test, qmet.forward_select])
def test_path_as_x_raises_with_reader_advice(function, tmp_path):
    for path, advice in [("chr1.bed", "open_bed"), (tmp_path / "X.csv", "read_csv")]:
        with pytest.raises(errors.InputError, match=f"got the path .*{advice}"):
            function(draw_null_data()[0], path)


@pytest.mark.parametrize("function", [qmet.marginal_test, qmet.forward_select])
def test_unused_c_raises_or_warns(function):
    y, X = draw_null_data(5)
    for options in (
        {"given": [0]},
        {"basis": 2},
        {"weights": np.exp(y)},
        {"groups": np.arange(200) // 5},
        {"n_boot": 0},
    ):
        with pytest.raises(TypeError, match="c has no effect"):
            function(y, X, c=8, **options)
    with pytest.warns(errors.InferenceWarning, match="c = 8 was not used.*tail has 20 rows"):
        function(y, X, 0.9, c=8, n_boot=19)


def test_adaptive_and_score_tables_are_equal():
    y, X = draw_null_data()
    adaptive, score = (
        qmet.marginal_test(y + X[:, 4], X, method=method, n_boot=99).table.sort_index()
        for method in ("adaptive", "score")
    )
    pd.testing.assert_frame_equal(adaptive, score)


def test_sparse_x_matches_dense_without_densifying():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random(1000, 40_000, 0.004, "csc", random_state=rng)
    y, subset = rng.normal(size=1000), X[:, :300]
    sparse, dense = (qmet.marginal_test(y, form, n_boot=99) for form in (subset, subset.toarray()))
    assert_allclose(sparse.null_distribution, dense.null_distribution)
    tracemalloc.start()
    qmet.marginal_test(y, X, n_boot=99, n_jobs=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.25 * 8 * 1000 * 40_000


def test_forward_selection_subtracts_each_marginal_effect():
    y, X = draw_null_data(20)
    X = np.random.default_rng(1).uniform(-2, 2, X.shape)
    y = y + 2 * X[:, 5] - X[:, 9]
    selection = qmet.forward_select(y, X, 0.6, alpha=0.01)
    assert (selection.selected, list(selection.table.entered)) == ([5, 9], [True, True, False])
    first = fit_with_intercept(y, X[:, 5], tau=0.6)
    first_effect = first.params.iloc[1] * X[:, 5]
    assert_allclose(selection.predict(X, steps=1), first.fittedvalues)
    assert_allclose(
        selection.predict(X),
        first_effect + fit_with_intercept(y - first_effect, X[:, 9], tau=0.6).fittedvalues,
    )
    assert len(qmet.forward_select(y, X, n_steps=4, n_boot=9).selected) == 4
    assert qmet.forward_select(y, X, max_steps=1).selected == [5]


@pytest.mark.parametrize("options", [{"conditional": True}, {"method": "wald"}])
def test_conditional_selection_matches_joint_fit(options):
    y, X = draw_null_data(20)
    y, frame = y + 2 * X[:, 0] - X[:, 1] + X[:, 7], pd.DataFrame(X).add_prefix("g")
    selection = qmet.forward_select(y, frame, given="g7", n_steps=2, **options)
    assert selection.selected == ["g0", "g1"]
    expected = fit_with_intercept(y, X[:, [7, 0, 1]])
    assert_allclose(selection.predict(frame[["g1", "g7", "g0"]]), expected.fittedvalues)
    if "method" in options:
        assert_allclose(selection.table.pvalue[2], expected.infer("nid").pvalues.iloc[3], rtol=1e-5)


def test_basis_prediction_uses_training_knots():
    y, X = draw_null_data(5)
    y = y + 2 * X[:, 2] ** 2
    quadratic = qmet.forward_select(y, X, basis=2, n_steps=1)
    assert_allclose(quadratic.predict(X), fit_with_intercept(y, X[:, 2], X[:, 2] ** 2).fittedvalues)
    spline = qmet.forward_select(y, X, basis="spline", n_steps=1)
    assert_allclose(spline.predict(X[:3]), spline.predict(X)[:3])
