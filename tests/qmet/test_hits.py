"""Each predictor's p-values, the hits, and the inputs of real screens."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_rank_scores
from scipy import sparse, stats
from statsmodels.stats.multitest import multipletests

from qrci import QuantReg, errors, qmet
from qrci.qmet import _inputs, _predictor_matrix, _score


@pytest.fixture
def genotype_data():
    """Genotypes, of which the first two have effects, and a numeric and a text covariate."""
    rng, n = np.random.default_rng(0), 300
    X = rng.binomial(2, rng.uniform(0.1, 0.5, 60), (n, 60)).astype(np.int8)
    given = pd.DataFrame({"age": rng.normal(size=n), "site": rng.choice(list("abc"), n)})
    y = 1.2 * X[:, 0] - X[:, 1] + given.age + (given.site == "b") + rng.normal(size=n)
    return y.to_numpy(copy=True), X, given


@pytest.fixture
def set_large_x_limits(monkeypatch):
    def set_limits():
        monkeypatch.setattr(_inputs, "_MAX_CACHED_CELLS", 0)
        monkeypatch.setattr(_predictor_matrix, "_MAX_READ_CELLS", 300 * 16)
        monkeypatch.setattr(_score, "_MIN_STEP_DOWN_COUNT", 10)
        monkeypatch.setattr(_score, "_MAX_STEP_DOWN_COUNT", 10)

    return set_limits


@pytest.mark.parametrize(("tau", "count_above"), [(0.5, 28), (0.5, 30), (0.9, 14), (0.9, 25)])
def test_rare_indicator_pvalue_matches_hypergeometric_tail(tau, count_above):
    n, y, x = 20_000, np.arange(20_000.0), np.zeros(20_000)
    x[: 30 - count_above] = x[-count_above:] = 1
    distribution, k = stats.hypergeom(n, round(n * (1 - tau)), 30), np.arange(31)
    expected = distribution.pmf(
        k[np.abs(k - distribution.mean()) >= count_above - distribution.mean() - 1e-9]
    ).sum()
    test = qmet.marginal_test(y, x, tau, n_boot=0)
    assert_allclose(test.table.pvalue, expected, rtol=0.25)
    assert abs(np.log(2 * stats.norm.sf(test.statistic) / expected)) > np.log(2)


def test_p_fwer_matches_westfall_young_step_down():
    """The reference uses independent permutations, and n is large enough to ignore densities."""
    rng, n = np.random.default_rng(1), 3000
    X = rng.normal(size=(n, 12))
    y = X @ np.r_[[0.3] * 7, 0.07, 0.06, 0.05, 0, 0] + rng.normal(size=n)
    scores, Z = compute_rank_scores(y, np.ones((n, 1)), 0.5), stats.zscore(X)
    observed, null = (
        np.abs(scores @ Z),
        np.abs(rng.permuted(np.tile(scores, (4000, 1)), axis=1) @ Z),
    )
    order = np.argsort(-observed)
    step_down = [
        (null[:, order[i:]].max(axis=1) >= observed[k]).mean() for i, k in enumerate(order)
    ]
    actual = qmet.marginal_test(y, X, method="score", n_boot=4000).table.p_fwer[order]
    assert_allclose(actual, np.maximum.accumulate(step_down), atol=0.03)
    single_step = (null.max(axis=1)[:, None] >= observed[order]).mean(axis=0)
    assert (single_step - actual).max() > 0.2


@pytest.mark.parametrize("method", ["auto", "adaptive", "bonferroni", "aov"])
def test_adjusted_pvalues_match_statsmodels_under_every_method(method):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (300, 20))
    y = 1.5 * X[:, 4] - X[:, 9] + rng.normal(size=300)
    test = qmet.marginal_test(y, X, [0.4, 0.6], method=method)
    assert list(test.hits(0.01).index) == [4, 9]
    assert qmet.marginal_test(y, X, method=method, gain=False).plot().axes
    assert_allclose(test.table.p_fdr, multipletests(test.table.pvalue, method="fdr_bh")[1])
    tables = [qmet.marginal_test(y, X, tau, n_boot=0).table.sort_index() for tau in (0.4, 0.6)]
    smaller, larger = np.sort([table.pvalue for table in tables], axis=0)
    assert_allclose(test.table.pvalue.sort_index(), np.minimum(2 * smaller, larger))
    assert_allclose(tables[0].p_fwer, multipletests(tables[0].pvalue, method="holm")[1])


def test_hit_slope_and_interval_match_marginal_regression(genotype_data):
    (y, X, given), row_weights, groups = genotype_data, np.geomspace(1, 4, 300), np.arange(300) // 5
    X = np.where(np.random.default_rng(1).random(X.shape) < 0.05, np.nan, X)
    sampling_options = {"weights": row_weights, "groups": groups}
    test = qmet.marginal_test(y, X, 0.4, given=given, missing="by_column", **sampling_options)
    hits = pickle.loads(pickle.dumps(test)).hits(0.02, "fdr", se="nid")
    assert list(hits.index) == [0, 1]
    for k in hits.index:
        data = given.assign(y=y, x=X[:, k])
        result = QuantReg.from_formula("y ~ age + site + x", data, **sampling_options).fit(
            0.4, se="nid"
        )
        expected = [result.params.x, *result.conf_int(0.02).loc["x"]]
        assert_allclose(hits.loc[k, ["slope", "lower", "upper"]].astype(float), expected)
    assert test.hits(1e-40, "fdr").empty
    with pytest.raises(errors.InputError, match="no p_fwer can reach"):
        test.hits(1e-4)


@pytest.mark.parametrize("weights", [None, np.geomspace(1, 4, 300)])
def test_by_column_fits_match_complete_case_fits(genotype_data, weights):
    (y, _, given), rng = genotype_data, np.random.default_rng(1)
    X = np.where(rng.random((300, 8)) < np.linspace(0, 0.5, 8), np.nan, rng.normal(size=(300, 8)))
    options = {"given": given, "weights": weights, "missing": "by_column"}
    actual = qmet.marginal_fit(y, X, 0.37, **options)
    test = qmet.marginal_test(y, X, 0.37, **options)
    for k, x in enumerate(X.T):
        data = given.assign(y=y, x=x).dropna()
        row_weights = None if weights is None else weights[~np.isnan(x)]
        full, null = (
            QuantReg.from_formula(formula, data, weights=row_weights).fit(0.37)
            for formula in ("y ~ age + site + x", "y ~ age + site")
        )
        # Above t = 1.959, the rank score test may increase the standard error.
        se = full.infer("nid").bse.x
        if abs(full.params.x) > 1.959 * se:
            se = np.clip(actual.se[k], se, abs(full.params.x) / 1.959)
        expected = [full.params.Intercept, full.params.x, se, full.objective]
        assert_allclose(actual.loc[k, ["intercept", "slope", "se", "loss"]], expected, rtol=1e-6)
        assert_allclose(test.table.gain[k], null.objective - full.objective, atol=1e-8)


def test_response_dependent_missingness_gives_no_false_hit(genotype_data):
    y, _, given = genotype_data
    X = np.random.default_rng(1).normal(size=(300, 200)) + 50 + 3 * given[["age"]].to_numpy()
    X[y > np.quantile(y, 0.7)] = np.nan
    X[:, 0] = np.where(np.isnan(X[:, 0]), np.nan, 2 * given.age)
    test = qmet.marginal_test(y, X, given=given, missing="by_column")
    assert (test.nobs, test.set_aside) == (300, [0])
    assert test.pvalue > 0.05
    with pytest.warns(errors.InferenceWarning, match="removed 90 of 300 rows"):
        qmet.marginal_test(y, X, missing="drop", n_boot=0)


def test_categorical_covariates_match_explicit_dummies(genotype_data):
    y, X, given = genotype_data
    frame, dummies = pd.DataFrame(X).add_prefix("m"), pd.get_dummies(given, drop_first=True)
    expected = qmet.marginal_test(y, frame, given=dummies.astype(float)).table
    combined = frame.join(given)
    for actual in (
        qmet.marginal_test(y, frame, given=given),
        qmet.marginal_test(y, frame, given=given.astype({"site": "category"})),
        qmet.marginal_test(y, combined, given=["age", "site"]),
    ):
        pd.testing.assert_frame_equal(actual.table, expected)
    weights = np.geomspace(1, 4, 300)
    options = {"weights": weights, "groups": np.arange(300) // 5, "conditional": True}
    selection = qmet.forward_select(y, combined, 0.4, given=["age", "site"], n_steps=2, **options)
    result = QuantReg.from_formula(
        "y ~ age + site + m0 + m1", combined.assign(y=y), weights=weights
    )
    assert_allclose(selection.predict(combined[:2]), result.fit(0.4).fittedvalues[:2])
    with pytest.raises(errors.InputError, match="'site' has the level 'z'"):
        selection.predict(combined.assign(site="z"))


def test_incomplete_selected_predictor_has_complete_case_slope(genotype_data):
    y, X, _ = genotype_data
    X = np.where(np.random.default_rng(1).random(X.shape) < 0.1, np.nan, X)
    selection = qmet.forward_select(y, X, 0.37, missing="by_column")
    first = QuantReg(y, np.column_stack([np.ones(300), X[:, selection.selected[0]]])).fit(0.37)
    assert sorted(selection.selected) == [0, 1]
    assert_allclose(selection.table.slope[1], first.params.x1)


def draw_families(rng):
    groups = np.repeat(np.arange(40), np.arange(40) % 9 + 2)
    effects, noise = rng.normal(size=(40, 41))[groups], rng.normal(size=(len(groups), 41))
    return (effects + noise)[:, 0], (effects + noise)[:, 1:] > 2, {"groups": groups}


def draw_skewed_batches(rng):
    groups = np.unique(rng.choice(30, 300, p=rng.dirichlet([2] * 30)), return_inverse=True)[1]
    X = rng.normal(size=(30, 40))[groups] + rng.normal(size=(300, 40))
    return rng.lognormal(size=30)[groups] + rng.normal(size=300), X, {"groups": groups}


def draw_precision_weights(rng):
    X = rng.normal(size=(200, 40))
    return rng.normal(size=200), X, {"weights": np.exp(X[:, 0] + X[:, 1])}


def draw_survey_weights(rng):
    y = rng.normal(size=400)
    return y, rng.random((400, 40)) < 0.05, {"weights": np.where(y > 1, 6.0, 1.0)}


@pytest.mark.parametrize("draw_data", [draw_families, draw_precision_weights, draw_survey_weights])
def test_level_holds_with_clusters_and_weights(draw_data):
    tables = []
    for seed in range(300):
        y, X, options = draw_data(rng := np.random.default_rng(seed))
        test = qmet.marginal_test(y, X, 0.8, n_boot=59, rng=rng, n_jobs=1, gain=False, **options)
        tables.append(test.table)
    # A hit must pass two tests, so the level is below 5%. The margin is two standard errors.
    assert np.mean([table.p_fwer.min() <= 0.05 for table in tables]) < 0.075
    assert 0 < (pd.concat(tables).pvalue < 0.01).mean() < 0.014


def test_level_holds_when_few_clusters_reach_the_tail():
    rejections = []
    for seed in range(400):
        y, X, options = draw_skewed_batches(rng := np.random.default_rng(seed))
        test = qmet.marginal_test(y, X, 0.9, n_boot=59, rng=rng, n_jobs=1, gain=False, **options)
        rejections.append(test.pvalue <= 0.05)
    assert np.mean(rejections) < 0.065


@pytest.mark.parametrize("method", ["adaptive", "bonferroni", "aov"])
def test_groups_require_score_method(genotype_data, method):
    with pytest.raises(errors.InputError, match=r"does not support groups\. Use method='score'"):
        qmet.marginal_test(*genotype_data[:2], method=method, groups=np.arange(300) // 5)


class ChunkedArray:
    """Provides only a shape and slices of columns, as a zarr array does."""

    def __init__(self, X):
        self._X, self.shape, self.chunks, self.max_slice_width = X, X.shape, (100, 8), 0

    def __getitem__(self, key):
        assert key[0] == slice(None)
        self.max_slice_width = max(self.max_slice_width, key[1].stop - key[1].start)
        return self._X[key]


@pytest.mark.parametrize("options", [{}, {"basis": 2}, {"groups": np.arange(300) // 5}])
def test_large_x_path_matches_small_x_path_for_every_container(
    genotype_data, set_large_x_limits, tmp_path, options
):
    y, X, given = genotype_data
    X[:, 5], X[:, 6], y[3] = 1, 2 - (np.arange(300) == 7), np.nan
    options = options | {"given": given, "missing": "by_column", "gain": True, "n_boot": 199}
    expected = qmet.marginal_test(y, X, [0.5, 0.8], **options)
    np.save(tmp_path / "X.npy", X.T)
    set_large_x_limits()
    chunked, mapped = ChunkedArray(X), np.load(tmp_path / "X.npy", mmap_mode="r").T
    containers = [
        X.astype(np.float32) + 1000,
        1e-30 * X,
        sparse.csr_array(X),
        pd.DataFrame(X, dtype="Int8"),
    ]
    se = {} if "basis" in options else {"se": "ker"}
    for container in (X, chunked, mapped, *containers):
        actual = qmet.marginal_test(y, container, [0.5, 0.8], **options)
        assert_allclose(actual.null_distribution, expected.null_distribution, rtol=1e-3)
        table = actual.table.loc[expected.table.index]
        assert_allclose(table[["pvalue", "p_fdr"]], expected.table[["pvalue", "p_fdr"]], rtol=1e-3)
        assert_allclose(table.p_fwer[:10], expected.table.p_fwer[:10], atol=0.011)
        assert (actual.set_aside, list(actual.hits(**se).index)) == ([5], [0, 1])
    assert chunked.max_slice_width <= 16


def test_memmap_is_neither_copied_nor_pickled(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "X.npy", rng.integers(0, 3, (50_001, 2000), dtype=np.int8))
    X, y = np.load(tmp_path / "X.npy", mmap_mode="r")[1:].T, rng.normal(size=2000)
    y += X[:, 40_000]
    qmet.marginal_test(y, X[:, :50], n_boot=0)
    tracemalloc.start()
    test = qmet.marginal_test(y, X, n_boot=0, n_jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
    assert test.table.gain.dropna().index.tolist() == [40_000]
    pickled = pickle.dumps(test)
    assert len(pickled) < X.nbytes / 10
    assert_array_equal(pickle.loads(pickled).hits(1e-9, se="nid"), test.hits(1e-9, se="nid"))
    assert list(test.hits(1e-9, se="nid").index) == [40_000]


def test_inflation_matches_median_pvalue_at_several_taus(genotype_data):
    test = qmet.marginal_test(*genotype_data[:2], np.arange(1, 10) / 10, n_boot=0, alpha=0.01)
    expected = stats.chi2.isf(test.table.pvalue.median(), 1) / stats.chi2.median(1)
    assert_allclose(test.inflation, expected)
    assert "Hits at 0.01" in test.summary().facts


def test_hits_rejects_se_with_basis(genotype_data):
    with pytest.raises(TypeError, match="no effect"):
        qmet.marginal_test(*genotype_data[:2], basis=2, n_boot=0).hits(se="nid")


def test_summary_reports_inflation(genotype_data):
    y, X, given = genotype_data
    test = qmet.marginal_test(y, X, given=given)
    assert_allclose(
        test.inflation, stats.chi2.isf(test.table.pvalue.median(), 1) / 0.4549, rtol=1e-3
    )
    assert test.summary().facts["Inflation"] == f"{test.inflation:.3f}"


def test_plots_show_pvalues_and_hit_thresholds(genotype_data):
    y, X, given = genotype_data
    test = qmet.marginal_test(y, X, given=given)
    [axis] = test.plot_manhattan(np.repeat(["1", "$X"], 30), np.arange(60) % 30).axes
    assert [label.get_text() for label in axis.get_xticklabels()] == ["1", "$X"]
    heights = -np.log10(test.table.pvalue)
    for line, control in zip(axis.lines, ["p_fwer", "p_fdr"], strict=True):
        assert_array_equal(heights >= line.get_ydata()[0], test.table[control] <= 0.05)
    points = test.plot_qq().axes[0].collections[0].get_offsets()
    assert_allclose(points[:, 1], np.sort(heights)[::-1])
    with pytest.raises(errors.InputError, match="each of the 60 columns"):
        test.plot_manhattan([1, 2])
