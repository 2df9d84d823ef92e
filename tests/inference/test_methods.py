"""Properties of the inference methods: conformance, exact replicates and reproducibility."""

import warnings
from dataclasses import dataclass

import hard_cases
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import METHODS, RESAMPLING_METHODS, make_linear_data, solve_full_lp
from scipy.stats import norm, t

from qrci import QuantReg, datasets, errors, inference, qmet, simulation
from qrci._estimators.density import estimate_density_at_zero
from qrci._parallel import create_rng, derive_seed
from qrci._solver.kernels import simplex


@pytest.mark.parametrize("se", [*METHODS, "cluster"])
def test_builtin_methods_pass_check_inference(se):
    assert inference.check_inference(se) is None


@dataclass(frozen=True)
class NormalTheory:
    """A covariance that assumes normal errors, with an optional injected ``fault``."""

    fault: str = ""

    def compute(self, fit):
        w = np.ones(len(fit.y)) if self.fault == "weights" else fit.weights
        counts = np.ones(len(fit.y)) if self.fault == "frequencies" else fit.counts
        bread = np.linalg.inv((fit.X.T * w**2 * counts) @ fit.X)
        residual_scales = np.std(w * fit.residuals, axis=1) + (1e-6 if self.fault == "units" else 0)
        variance = fit.taus * (1 - fit.taus) * (residual_scales / norm.pdf(norm.ppf(fit.taus))) ** 2
        scale = 9 if self.fault == "length" else 1
        return inference.Inference.from_cov(fit, scale * variance[:, None, None] * bread)


def test_third_party_method_conforms_and_appears_in_summary(engel_model):
    inference.check_inference(NormalTheory())
    assert "NormalTheory" in engel_model.fit().summary(se=NormalTheory()).as_text()


@pytest.mark.parametrize("fault", ["weights", "frequencies", "units", "length"])
def test_check_inference_detects_faults(fault):
    with pytest.raises(AssertionError, match=fault):
        inference.check_inference(NormalTheory(fault))


@pytest.mark.parametrize("case", list(hard_cases.cases(0)), ids=lambda case: case.name)
def test_every_method_returns_intervals_or_warns_or_raises(case):
    result = QuantReg(case.y, case.X, weights=case.weights).fit(case.tau)
    for se in METHODS:
        options = {"n_boot": 20} if se in RESAMPLING_METHODS else {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", errors.InferenceWarning)
            try:
                lengths = np.diff(result.conf_int(se=se, **options))
            except errors.InferenceError:
                continue
        assert not (lengths <= 0).any(), se
        assert caught or not np.isnan(lengths).any(), se


@pytest.mark.parametrize("n", [150, 6000])
@pytest.mark.parametrize("method", [inference.XY, inference.WXY, inference.PWY, inference.Cluster])
def test_replicates_match_highs_on_perturbed_problem(method, n):
    (y, X), tau, w = make_linear_data(n, 4, heteroscedastic=True), 0.3, np.linspace(0.5, 2, n)
    groups = np.arange(n) // 3 if method is inference.Cluster else None
    result, method = QuantReg(y, X, weights=w, groups=groups).fit(tau), method(n_boot=5, rng=7)
    [(counts, scores, terms)] = method.perturb(result.raw, create_rng(derive_seed(7), 0), 5)
    terms = terms if scores is None else (scores * w) @ X
    cluster_correction = 1 if groups is None else np.sqrt(n / 3 / (n / 3 - 1))
    draws = result.params + (result.infer(method).draws - result.params) / cluster_correction
    for b, draw in enumerate(draws.to_numpy()):
        weights = w * (1 if counts is None else counts[b])
        expected = solve_full_lp(y, X, tau, weights, None if terms is None else terms[b])[1]
        assert_allclose(draw, expected, rtol=1e-7)


def test_wild_replicate_matches_fit_to_wild_response():
    (y, X), tau, method = make_linear_data(120, 3), 0.3, inference.Wild(n_boot=4, rng=1)
    result = QuantReg(y, X).fit(tau)
    r, leverage = result.resid.to_numpy(), (np.linalg.qr(X)[0] ** 2).sum(axis=1)
    density = estimate_density_at_zero(result.raw.solutions[0])
    assert_allclose(density, norm.pdf(norm.ppf(tau)), rtol=0.25)
    magnitudes = np.abs(r + leverage * result.rank_scores.to_numpy() / density)
    signs = np.where(create_rng(derive_seed(1), 0).random((4, 120)) < tau, -2 * tau, 2 * (1 - tau))
    expected = [solve_full_lp(y - r + v * magnitudes, X, tau)[1] for v in signs]
    assert_allclose(result.infer(method).draws, expected, rtol=1e-7)


@pytest.mark.parametrize("se", ["wxy", "pwy", "riid"])
def test_uncertified_refits_fall_back_to_highs(engel_model, monkeypatch, se):
    options = {"interpolate": True} if se == "riid" else {"n_boot": 20}
    expected = engel_model.fit().conf_int(se=se, **options)
    kernel = simplex.refit_block

    def simulate_kernel_failure(*args):
        step, dual, basis, status = kernel(*args)
        return 0 * step, 0 * dual, 0 * basis, 0 * status + simplex.FAILED

    monkeypatch.setattr(simplex, "refit_block", simulate_kernel_failure)
    assert_allclose(engel_model.fit().conf_int(se=se, **options), expected, rtol=1e-9)


@pytest.mark.parametrize("se", RESAMPLING_METHODS)
def test_draws_are_reproducible_for_any_number_of_threads(se):
    result = QuantReg(*make_linear_data(3000, 3)).fit()
    serial, parallel, reseeded = (
        result.infer(se, n_boot=150, **options).draws
        for options in ({"n_jobs": 1}, {"n_jobs": 3}, {"rng": np.random.default_rng(5)})
    )
    assert_array_equal(serial, parallel)
    assert not np.allclose(serial, reseeded)


@pytest.mark.parametrize("se", ["xy", "pwy", "wild"])
def test_draws_are_shared_across_taus(engel_model, se):
    path = engel_model.fit([0.6, 0.4])
    draws = path.infer(se).draws
    assert_allclose(draws[0.4], path[0.4].infer(se).draws)
    assert draws[0.4]["income"].corr(draws[0.6]["income"]) > 0.5
    assert_allclose(path.cov_params(se=se), draws.cov())


def test_m_out_of_n_matches_asymptotic_standard_errors():
    result = QuantReg(*make_linear_data(4000, 2)).fit()
    assert_allclose(result.infer("xy", m=400).bse, np.sqrt(np.pi / 2 / 4000), rtol=0.15)
    with pytest.raises(errors.InputError, match="more than the 4000"):
        result.infer("xy", m=4001)


def test_percentile_intervals_are_order_statistics_and_agree_with_their_pvalues(engel_model):
    result = engel_model.fit(se=inference.PWY(interval="percentile"))
    draws = np.sort(result.infer().draws, axis=0)
    assert_allclose(result.conf_int(0.05), draws[[24, 974]].T)
    for alpha in (0.5, 0.031, 0.002, 1e-6):
        for limit, outward in zip(result.conf_int(alpha).loc["income"], [-1e-9, 1e-9], strict=True):
            inside, outside = (result.t_test(([0, 1], limit + s * outward)).pvalue for s in (-1, 1))
            assert outside < alpha < inside


def test_mcmb_is_consistent_under_heteroscedasticity():
    group = np.arange(4000) % 2
    y = (1 + 9 * group) * np.random.default_rng(0).normal(size=4000)
    result = QuantReg(y, np.column_stack([np.ones(4000), group])).fit()
    expected = np.sqrt(np.pi / 2 / 2000 * np.array([1, 101]))
    assert_allclose(result.infer("mcmb").bse, expected, rtol=0.25)
    assert result.infer("mcmb", transform="symmetric").bse.iloc[1] < 0.75 * expected[1]


def test_rank_interpolation_uses_profile_breakpoints_on_tied_data():
    model = QuantReg.from_formula(
        "stack_loss ~ air_flow + water_temp + acid_conc", datasets.load_stackloss()
    )
    limits = model.fit(0.5).conf_int(0.1, se="riid", interpolate=True)
    assert_allclose(limits.loc["air_flow", 0], 0.5231, atol=1e-4)


@pytest.mark.parametrize("se", ["riid", "rnid"])
def test_rank_pvalue_crosses_alpha_at_exact_confidence_limit(se):
    y, X = make_linear_data(90, 3, heteroscedastic=True)
    limit = QuantReg(y, X).fit(0.4).conf_int(0.1, se=se, interpolate=False).iloc[2, 1]
    inside, outside = (
        QuantReg(y - (limit + step) * X[:, 2], X).fit(0.4).infer(se).pvalues.iloc[2]
        for step in (-1e-7, 1e-7)
    )
    assert outside <= 0.1 < inside


def test_exact_rank_limits_minimize_loss_with_linear_term():
    (y, X), tau = make_linear_data(3000, 4), 0.7
    kappa = t.ppf(0.995, 2996) * np.sqrt(tau * (1 - tau) / np.linalg.inv(X.T @ X)[1, 1])
    expected = [
        solve_full_lp(y, X, tau, linear_term=side * kappa * np.eye(4)[1])[1][1] for side in (1, -1)
    ]
    actual = QuantReg(y, X).fit(tau).conf_int(0.01, se="riid", interpolate=False)
    assert_allclose(actual.iloc[1], expected, rtol=1e-8)


def test_rank_methods_have_no_covariance(engel_model):
    result = engel_model.fit().infer("rnid")
    assert result.bse.isna().all()
    with pytest.raises(errors.InferenceError, match="se='nid'"):
        result.cov_params()


@pytest.mark.parametrize("se", METHODS)
def test_frequency_weights_match_repeated_rows(se):
    (y, X), counts = make_linear_data(400, 2), np.arange(400) % 3 + 1
    options = {"n_boot": 4000} if se in RESAMPLING_METHODS else {}
    actual, expected = (
        np.diff(model.fit(0.4).conf_int(se=se, **options))
        for model in (
            QuantReg(y, X, freq_weights=counts),
            QuantReg(y.repeat(counts), X.repeat(counts, 0)),
        )
    )
    assert_allclose(actual, expected, rtol=0.12 if options else 1e-7)


def test_coverage_on_clustered_data_requires_groups():
    methods = [
        "nid",
        "ker",
        *(cls(n_boot=99) for cls in (inference.XY, inference.WXY, inference.Cluster)),
    ]
    study = simulation.coverage("clustered", methods, n=500, reps=300, rng=0, n_jobs=1)
    assert study.table["coverage"].between(0.9, 0.995).all()

    def simulate_without_groups(rng, n, tau):
        return simulation.DESIGNS["clustered"](rng, n, tau)[:3]

    naive = simulation.coverage(simulate_without_groups, ["nid"], n=500, reps=300, rng=0)
    assert (naive.table["coverage"] < 0.85).all()


@pytest.mark.parametrize("se", ["iid", "riid", "rnid", "pwy", "mcmb", "wild", NormalTheory()])
def test_method_without_group_support_raises(se):
    result = QuantReg(*make_linear_data(200, 2), groups=np.arange(200) % 40).fit()
    with pytest.raises(errors.InferenceError, match="groups"):
        result.infer(se)
    assert (result.infer().name, result.infer("wxy").df) == ("boot", 39)


def test_only_single_cluster_dummy_has_nan_standard_error(wages):
    result = QuantReg.from_formula("wage ~ school + I(firm == 3)", wages, groups="firm").fit()
    with pytest.warns(errors.InferenceWarning, match="single cluster"):
        assert result.bse.isna().to_dict() == {
            "Intercept": False,
            "I(firm == 3)[T.True]": True,
            "school": False,
        }


@pytest.mark.parametrize("field", ["counts", "scores", "linear"])
def test_perturbation_with_wrong_shape_raises(engel_model, field):
    class WrongShape(inference.Bootstrap):
        def perturb(self, fit, rng, size):
            yield inference.Perturbation(**{field: np.ones((size, 7))})

    with pytest.raises(errors.InferenceError, match=f"Perturbation.{field} must be of shape"):
        engel_model.fit().infer(WrongShape())


def test_marginal_nid_standard_errors_are_invariant_to_response_offset():
    """Where the fits at tau +/- h share a row, their spacing is the offset's rounding error."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(80, 1500)), rng.normal(size=80)
    expected, actual = (qmet.marginal_fit(y + offset, X, 0.15)["se"] for offset in (0, 1e8))
    assert_allclose(actual, expected, rtol=1e-2)
