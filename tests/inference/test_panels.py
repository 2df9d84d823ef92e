"""Inference with absorbed effects, approximate draws, and two-way clusters."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_balanced_panel, make_dummies, make_linear_data, solve_full_lp
from scipy import sparse
from scipy.stats import norm
lazy from maketables import ETable
lazy from stargazer.stargazer import Stargazer

from qrci import QuantReg, errors, inference, interop
from qrci.inference import approximate


def fit_panel(data, tau, formula="y ~ x + z | unit", **options):
    return QuantReg.from_formula(formula, data, **options).fit(tau)


def compute_root_mean_square(result, inferred):
    return np.sqrt(((inferred.draws - result.params) ** 2).mean())


@pytest.mark.parametrize(("periods", "tau", "scaling"), [(5, 0.8, 1), (10, 0.2, 1), (5, 0.5, 0)])
def test_default_covers_in_short_panels_with_bounded_length(periods, tau, scaling):
    true_coef, runs = np.array([1 + scaling * norm.ppf(tau), 1]), []
    for seed in range(40):
        result = fit_panel(make_balanced_panel(400, periods, seed, scaling), tau)
        runs.append([result.params, *result.conf_int(n_boot=40, n_jobs=1).T.to_numpy()])
    params, lower, upper = np.swapaxes(runs, 0, 1)
    # At a true 95%, 34 or fewer of 40 are covered once in 70 times.
    assert (((lower < true_coef) & (true_coef < upper)).sum(axis=0) > 34).all()
    assert np.mean(upper - lower, axis=0)[1] < 1.6 * 3.92 * params[:, 1].std()


@pytest.mark.parametrize(("periods", "tau"), [(4, 0.8), (5, 0.2), (10, 0.8)])
def test_correction_removes_most_of_the_bias(periods, tau):
    result, true_coef = (
        fit_panel(make_balanced_panel(200_000 // periods, periods, scale_slope=1), tau),
        1 + norm.ppf(tau),
    )
    assert abs(result.corrected_params.x - true_coef) < 0.35 * abs(result.params.x - true_coef)


def test_bias_is_invariant_to_row_order():
    data = make_balanced_panel(200, 6, scale_slope=1)
    assert_allclose(
        fit_panel(data.sample(frac=1, random_state=0), 0.7).bias, fit_panel(data, 0.7).bias
    )


def test_frequency_weights_match_the_bias_and_standard_errors_of_repeated_rows():
    data = make_balanced_panel(300, 3, scale_slope=1).assign(k=lambda data: 1 + data.period)
    weighted, repeated = (
        fit_panel(data, 0.7, freq_weights="k"),
        fit_panel(data.loc[data.index.repeat(data.k)], 0.7),
    )
    assert_allclose(weighted.bias, repeated.bias)
    assert_allclose(weighted.infer(n_boot=40).bse, repeated.infer(n_boot=40).bse, rtol=0.03)


def test_exact_draws_are_refits_under_a_weight_for_each_unit():
    data, perturbations = make_balanced_panel(25, 4), []

    class RecordingBoot(inference.Boot):
        def perturb(self, fit, rng, size):
            perturbations.append(next(super().perturb(fit, rng, size)))
            yield perturbations[-1]

    result = fit_panel(data, 0.3)
    changes = result.infer(RecordingBoot(n_boot=3, n_jobs=1)).draws - result.params
    X = np.hstack([data[["x", "z"]], make_dummies(data.unit)])
    for change, (counts, _, _) in zip(changes.to_numpy(), perturbations, strict=True):
        assert len(np.unique(counts)) == 25
        expected = solve_full_lp(data.y.to_numpy(), X, 0.3, counts[0])[1][:2] - result.params
        assert_allclose(change, expected * np.sqrt(25 / 24), atol=1e-8)


def fit_rare_dummies():
    rng, (y, X) = np.random.default_rng(0), make_linear_data(800, 60, heteroscedastic=True)
    X[:, 1:20] = rng.random((800, 19)) < 0.04
    return QuantReg(y + rng.standard_t(3, 800), X).fit(0.85)


def fit_sparse_dummies():
    data = make_balanced_panel(101, 6)
    return QuantReg(
        data.y, sparse.csr_array(np.column_stack([data.x, make_dummies(data.unit)]))
    ).fit(0.4)


@pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")
@pytest.mark.parametrize(
    "fit_model",
    [
        lambda: QuantReg(*make_linear_data(700, 60), weights=np.geomspace(1, 9, 700)).fit(),
        fit_rare_dummies,
        fit_sparse_dummies,
        lambda: fit_panel(
            make_balanced_panel(150, 5, scale_slope=1),
            0.8,
            "y ~ x + z | unit + period",
            weights="x",
        ),
        lambda: fit_panel(make_balanced_panel(8, 150), 0.3),
    ],
)
def test_approximate_standard_errors_are_within_3_percent_of_exact(fit_model):
    result = fit_model()
    approximated, exact = (result.infer(n_boot=200, exact=exact) for exact in (False, True))
    assert re.fullmatch(r"[1-9]\d* approximate, \d+ exact", approximated.raw.details["Refits"])
    assert "Refits" not in exact.raw.details
    assert_allclose(
        compute_root_mean_square(result, approximated),
        compute_root_mean_square(result, exact),
        rtol=0.03,
    )


def test_unconverged_draws_are_refitted_exactly(monkeypatch):
    result = QuantReg(*make_linear_data(700, 60)).fit()
    exact = result.infer(n_boot=60, exact=True)
    monkeypatch.setattr(approximate, "_ITERATION_COUNTS", (2, 3))
    assert_array_equal(result.infer(n_boot=60).draws, exact.draws)
    # With the pilot check disabled, the drift check alone must correct the draws.
    for limit in ("_MAX_MEAN_ERROR", "_MAX_ERROR", "_MAX_SPREAD_ERROR"):
        monkeypatch.setattr(approximate, limit, np.inf)
    assert_allclose(result.infer(n_boot=60).bse, exact.bse, rtol=0.03)


@pytest.mark.parametrize("se", ["nid", "ker", "iid", "rnid", "xy", "wxy", "pwy", "mcmb", "cluster"])
def test_invalid_method_in_a_short_panel_raises_and_suggests_boot(se):
    with pytest.raises(errors.InferenceError, match=r"is invalid for absorbed .* se='boot'"):
        fit_panel(make_balanced_panel(50, 5), 0.5, groups="unit").summary(se=se)


@pytest.mark.parametrize("se", ["nid", "ker", "iid"])
@pytest.mark.parametrize("groups", [None, "period"])
def test_sandwich_with_long_levels_matches_dummies(se, groups):
    data, taus = make_balanced_panel(5, 301, scale_slope=1), [0.3, 0.6]
    groups = None if se == "iid" else groups
    absorbed, dense = (
        fit_panel(data, taus, formula, weights=1 + data.x, groups=groups).cov_params(se=se)
        for formula in ("y ~ x + z | unit", "y ~ x + z + C(unit)")
    )
    assert_allclose(absorbed, dense.loc[absorbed.index, absorbed.columns], rtol=1e-7)


def test_two_rows_per_level_identify_only_the_median():
    with pytest.raises(errors.InferenceError, match="every tau gives the median's slopes"):
        fit_panel(make_balanced_panel(200, 2), 0.8).infer()
    with pytest.warns(errors.InferenceWarning, match="bias cannot be estimated"):
        assert fit_panel(make_balanced_panel(200, 2), 0.8).corrected_params.isna().all()
    assert_allclose(
        fit_panel(make_balanced_panel(200, 2), 0.8).params,
        fit_panel(make_balanced_panel(200, 2), 0.5).params,
    )


def test_hypothesis_tests_reject_only_nonzero_coefficients():
    data = make_balanced_panel(150, 6, scale_slope=1).assign(
        noise=np.random.default_rng(1).normal(size=900)
    )
    boot, formula = inference.Boot(n_boot=99), "y ~ x + z + noise | unit"
    path = QuantReg.from_formula(formula, data).fit([0.25, 0.75], se=boot)
    result = path[0.75]
    for test in (result.wald_test, result.rank_test, result.lr_test, path.test_no_effect):
        assert test("z", se=boot).pvalue < 1e-3 < test("noise", se=boot).pvalue
    smaller = fit_panel(data, 0.75, "y ~ x + z | unit")
    assert_allclose(*(result.lr_test(terms, se=boot).pvalue for terms in (smaller, "noise")))
    pvalues = path.test_equal_slopes().by_term.pvalue
    assert pvalues.x < 0.05 < pvalues.noise
    with pytest.raises(errors.InputError, match="same factors"):
        result.lr_test(fit_panel(data, 0.75, "y ~ x + z | period"))


@pytest.mark.parametrize("periods", [5, 10, 100])
def test_prediction_intervals_cover_new_rows_of_known_units(periods):
    data = make_balanced_panel(3000 // periods, 2 * periods, scale_slope=0.5)
    training, held_out = data[data.period < periods], data[data.period >= periods]
    intervals = fit_panel(training, 0.5).prediction_interval(held_out, alpha=0.2)
    assert 0.76 < held_out.y.between(intervals.lower, intervals.upper).mean() < 0.85


def test_summaries_plots_and_tables_name_the_factors():
    data = make_balanced_panel(40, 5).rename(columns={"period": "a<&b"})
    model = QuantReg.from_formula("y ~ x + z | unit + Q('a<&b')", data)
    path = model.fit([0.3, 0.7], se=inference.Boot(n_boot=40))
    summary = path[0.3].summary()
    entries = [summary.facts[k] for k in ("Absorbed unit", "Absorbed a<&b", "Clusters")]
    assert entries == ["40 levels", "5 levels", "40 (unit)"]
    assert "The slopes are unique" in summary.notes[-1]
    assert list(path[0.3].compare().index.unique("method")) == ["boot"]
    ols = np.linalg.lstsq(
        np.hstack([data[["x", "z"]], make_dummies(data.unit, data["a<&b"])]), data.y
    )[0]
    assert_allclose(path.plot().axes[1].lines[1].get_ydata(), ols[1])
    upper, lower = (line.get_ydata().mean() for line in path.plot_fit("x").axes[0].lines)
    assert data.y.quantile(0.2) < lower < upper < data.y.quantile(0.8)
    interop.register_stargazer()
    interop.register_maketables()
    assert "unit, a&lt;&amp;b" in Stargazer(list(path)).render_html()
    assert r"unit, a\textless{}\&b" in Stargazer(list(path)).render_latex()
    assert re.search(r"unit & x & x", ETable(list(path)).make(type="tex"))


def make_crossed_clusters(seed, size=30):
    rng, (a, b) = np.random.default_rng(seed), np.divmod(np.arange(size**2), size)
    x, e = rng.normal(size=(2, size))[:, a] + rng.normal(size=(2, size))[:, b]
    X = np.column_stack([np.ones(len(a)), x + rng.normal(size=len(a))])
    return X[:, 1] + e + rng.normal(size=len(a)), X, a, b


@pytest.mark.parametrize("se", ["nid", "ker"])
def test_two_way_covariance_matches_cameron_gelbach_and_miller(se):
    y, X, a, b = make_crossed_clusters(0)
    V = [QuantReg(y, X, groups=g).fit().cov_params(se=se) for g in ([a, b], a, b, 30 * a + b)]
    assert_allclose(V[0], V[1] + V[2] - V[3], rtol=1e-9)


def test_two_way_clusters_cover_where_one_way_undercovers():
    covered = []
    for seed in range(150):
        y, X, a, b = make_crossed_clusters(seed)
        intervals = [
            QuantReg(y, X, groups=g).fit().conf_int(n_boot=99, n_jobs=1) for g in ([a, b], a)
        ]
        covered.append([interval.iloc[0, 0] < 0 < interval.iloc[0, 1] for interval in intervals])
    two_way, one_way = np.mean(covered, axis=0)
    assert one_way < 0.9 < two_way < 1
