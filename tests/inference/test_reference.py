"""Comparisons with reference values from R's quantreg 6.1."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from qrci import QuantReg, datasets
from qrci._estimators.density import compute_bandwidth

CASES = json.loads((Path(__file__).parents[1] / "data" / "expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")


def list_case_fields(kind):
    return [
        pytest.param(case, field, id=f"{case['csv']}-{case['tau']}-{field}")
        for case in CASES
        for field in case[kind]
    ]


def fit_case(case):
    data = getattr(datasets, "load_" + case["csv"].removesuffix(".csv"))()
    return QuantReg.from_formula(case["formula"], data).fit(case["tau"])


@pytest.mark.parametrize(("case", "field"), list_case_fields("confirmed"))
def test_deterministic_values_match_r(case, field):
    result, (kind, _, method) = fit_case(case), field.partition("_")
    assert (list(result.params.index), result.is_unique) == (case["terms"], case["unique"])
    actual = {
        "coef": lambda: result.params,
        "objective": lambda: result.objective,
        "se": lambda: result.infer(method).bse,
        "ci": lambda: result.conf_int(0.1, se=method, interpolate=True).replace(
            [-np.inf, np.inf], np.nan
        ),
    }[kind]()
    # R subtracts 1.5e-8 from the spacing of two fits, which matters in barro's small units.
    tolerance = 1e-4 if case["csv"] == "barro.csv" and method in ("nid", "rnid") else 1e-6
    assert_allclose(actual, np.array(case[field], dtype=float), rtol=tolerance, atol=1e-12)


@pytest.mark.parametrize(("case", "field"), list_case_fields("mc_agreed"))
def test_bootstrap_standard_errors_match_r_within_monte_carlo_error(case, field):
    options = {"transform": "symmetric"} if field == "se_mcmb" else {}
    assert_allclose(
        fit_case(case).infer(field[3:], n_boot=8000, **options).bse, case[field], rtol=0.08
    )


def test_bandwidths_match_r_at_engel_median():
    assert_allclose(
        [compute_bandwidth(235, 0.5), compute_bandwidth(235, 0.5, "bofinger")],
        [0.15744, 0.21735],
        1e-4,
    )


def test_exact_rank_limits_are_outer_breakpoints(engel_model):
    limits = engel_model.fit().conf_int(0.1, se="riid", interpolate=False).loc["income"]
    assert_allclose(limits, [0.48609, 0.60207], atol=1e-5)


def test_equal_slopes_matches_r_at_engel_quartiles(engel_model):
    test = engel_model.fit([0.25, 0.5, 0.75]).test_equal_slopes(se="nid")
    assert (round(test.statistic, 4), test.df) == (15.5567, (2, 703))


@pytest.fixture
def barro_result():
    formula = "y_net ~ lgdp2 + mse2 + fse2 + Iy2 + pol2"
    return QuantReg.from_formula(formula, datasets.load_barro()).fit(0.25)


@pytest.mark.parametrize(
    ("test", "se", "statistic", "pvalue"),
    [
        ("wald_test", "nid", 0.827628790195, 0.439006594436),
        ("wald_test", "ker", 0.506574339253, 0.603550283945),
        ("rank_test", "riid", 1.10862754361, 0.332613882608),
        ("rank_test", "rnid", 1.09540777496, 0.336977691268),
    ],
)
def test_nested_tests_match_anova(barro_result, test, se, statistic, pvalue):
    options = {"densities": "restricted"} if se == "rnid" else {}
    actual = getattr(barro_result, test)(["mse2", "fse2"], se=se, **options)
    assert actual.df == (2, 155)
    assert_allclose([actual.statistic, actual.pvalue], [statistic, pvalue], rtol=1e-4)


def test_fit_statistics_match_r(barro_result):
    actual = [barro_result.llf, barro_result.aic, barro_result.bic, barro_result.prsquared]
    assert_allclose(
        actual, [379.690764045531, -747.381528091062, -728.893101901156, 0.195820745521]
    )


def test_equal_slopes_by_term_matches_r():
    path = QuantReg.from_formula("y_net ~ lgdp2 + Iy2", datasets.load_barro()).fit(
        [0.25, 0.5, 0.75]
    )
    expected = [[4.6450727188, 0.0100439575, 2, 481], [0.0767462670, 0.9261361506, 2, 481]]
    assert_allclose(path.test_equal_slopes(se="nid").by_term, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("se", "hall_sheather", "bofinger"),
    [
        ("iid", 0.0233173618431, 0.0235683832798),
        ("nid", 0.0246737092386, 0.0241965925661),
        ("ker", 0.0241683075432, 0.0259888348274),
    ],
)
def test_weighted_standard_errors_match_r_with_both_bandwidths(se, hall_sheather, bofinger):
    data = datasets.load_engel()
    result = QuantReg.from_formula("foodexp ~ income", data, weights=1000 / data.income).fit(0.25)
    actual = [
        result.infer(se, bandwidth=rule).bse["income"] for rule in ("hall-sheather", "bofinger")
    ]
    assert_allclose(actual, [hall_sheather, bofinger], rtol=1e-6)
    limits = result.conf_int(0.1, se="rnid", interpolate=True).loc["income"]
    assert_allclose(limits, [0.472330909045, 0.533476915357], rtol=1e-6)


def test_prediction_intervals_match_predict(engel_model):
    actual = engel_model.fit().get_prediction({"income": [500, 1500]}, se="nid").conf_int()
    assert_allclose(actual, [[348.0178159, 375.1272302], [873.4843205, 970.0218279]])


def test_lasso_alpha_is_lambda_over_twice_n():
    """Against rq(method="lasso", lambda=1, tau=0.25)."""
    model = QuantReg.from_formula("y_net ~ lgdp2 + mse2 + Iy2", datasets.load_barro())
    expected = [-0.01534586499668, -0.00023690178719, 0.00313857818065, 0.09230464624489]
    assert_allclose(model.fit_regularized(0.25, 1 / (2 * 161), standardize=False).params, expected)


def test_interpolated_limit_differs_from_r_only_through_duplicate_rows():
    """R passes Engel's identical rows 170 and 171 one at a time, as if they differed slightly."""
    data = datasets.load_engel()

    def compute_lower_limit(data, **options):
        result = QuantReg.from_formula("foodexp ~ income", data, **options).fit(0.05)
        return result.conf_int(0.1, se="riid", interpolate=True).loc["Intercept", 0]

    deduplicated = data.value_counts().reset_index()
    assert_allclose(
        compute_lower_limit(data), compute_lower_limit(deduplicated, freq_weights="count")
    )
    data.loc[171, "foodexp"] += 1e-5
    assert_allclose(compute_lower_limit(data), 98.302116956658, rtol=1e-6)
