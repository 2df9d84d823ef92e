"""The default method's clusters in a panel, for absorbed effects and for dummies."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from scipy.stats import norm

from qrci import QuantReg, errors, inference

BOOT = inference.Boot(n_boot=60, n_jobs=1)


def make_panel(units, periods, seed=0, *, slope_spread=0.0, rho=0.0, shock=0.0):
    """The mean slope is 1. x and e are AR(1), with any ``shock`` that a period's rows share."""
    rng = np.random.default_rng(seed)
    shocks = rng.normal(size=(2, units, periods + 50))
    x, e = lfilter([np.sqrt(1 - rho**2)], [1, -rho], shocks)[..., 50:]
    x, e = np.array([x, e]) + shock * rng.normal(size=(2, 1, periods))
    effect, slope = rng.normal(size=(2, units, 1))
    y = effect + (1 + slope_spread * slope) * x + e
    unit, period = np.divmod(np.arange(units * periods), periods)
    columns = {"y": y.ravel(), "x": x.ravel(), "unit": unit, "period": period}
    return pd.DataFrame(columns).sample(frac=1, random_state=0)


def fit_panel(data, formula="y ~ x | unit", tau=0.5, **options):
    return QuantReg.from_formula(formula, data, **options).fit(tau, se=BOOT)


@pytest.mark.parametrize(
    ("shape", "design", "formula", "options"),
    [
        ((8, 30), {"slope_spread": 0.7}, "y ~ x | unit", {}),
        ((12, 30), {"slope_spread": 0.7}, "y ~ x + C(unit)", {}),
        ((10, 60), {"rho": 0.9}, "y ~ x | unit + period", {"time": "period"}),
        ((10, 20), {"shock": 1.0}, "y ~ x | unit", {"time": "period"}),
    ],
)
@pytest.mark.filterwarnings("ignore:With only .* blocks")
def test_default_covers_under_dependence_within_a_factor(shape, design, formula, options):
    results = (
        fit_panel(make_panel(*shape, seed, **design), formula, **options) for seed in range(40)
    )
    lower, upper = np.transpose([result.conf_int().loc["x"] for result in results])
    # Resampling rows covers under 70%. At a true 94%, 33 or fewer of 40 occur once in 110 times.
    assert np.count_nonzero((lower < 1) & (upper > 1)) > 33


def test_interval_is_short_for_independent_rows_in_few_levels():
    lengths = [np.diff(fit_panel(make_panel(8, 30, seed)).conf_int())[0, 0] for seed in range(40)]
    asymptotic_standard_error = 0.5 / norm.pdf(0) / np.sqrt(240)
    assert np.mean(lengths) < 1.4 * 3.92 * asymptotic_standard_error


@pytest.mark.parametrize(
    ("shape", "design", "formula", "options", "expected"),
    [
        ((10, 200), {"rho": 0.9}, "y ~ x | unit + period", {"time": "period"}, "10 (unit)"),
        ((30, 150), {"slope_spread": 1}, "y ~ x | unit", {}, "30 (unit)"),
        ((10, 200), {"slope_spread": 1}, "y ~ x | unit + period", {}, "10 (unit) and 200 (period)"),
        ((4, 200), {"slope_spread": 1}, "y ~ x | unit", {}, None),
        ((10, 200), {"slope_spread": 1}, "y ~ x + C(unit)", {}, None),
        ((30, 30), {"slope_spread": 1}, "y ~ x | unit", {"groups": "period"}, "30"),
    ],
)
def test_summary_names_the_clusters(shape, design, formula, options, expected):
    header = fit_panel(make_panel(*shape, **design), formula, **options).summary().facts
    assert header.get("Clusters") == expected
    assert "Blocks in time" not in header


def test_common_shocks_add_a_second_way_to_groups():
    data = make_panel(40, 30, shock=1.0)
    result = fit_panel(data, "y ~ x", groups="unit", time="period")
    assert "40 (groups)" in result.summary().facts["Clusters"]
    assert result.bse["x"] > 2 * fit_panel(data, "y ~ x", groups="unit").bse["x"]


@pytest.mark.parametrize("units", [25, 100])
def test_slope_interval_with_dummies_matches_absorbed_effects(units):
    data = make_panel(units, 5, slope_spread=0.5)
    absorbed, dense = (
        fit_panel(data, formula, 0.7) for formula in ("y ~ x | unit", "y ~ x + C(unit)")
    )
    matrix = pd.get_dummies(data[["x", "unit"]], columns=["unit"], dtype=float)
    for result in (dense, QuantReg(data["y"], matrix).fit(0.7, se=BOOT)):
        assert_allclose(result.conf_int().loc["x"], absorbed.conf_int().loc["x"], rtol=1e-6)
        assert_allclose(result.corrected_params["x"], absorbed.corrected_params["x"], rtol=1e-6)


def test_dummies_keep_the_standard_errors_of_independent_rows():
    data = make_panel(20, 41)
    inferred = fit_panel(data, "y ~ x + C(unit)").infer(n_boot=300)
    expected = 0.5 / norm.pdf(0) * np.sqrt(2 / 41)
    assert_allclose(inferred.bse.filter(like="unit").mean(), expected, rtol=0.25)
    assert inferred.df.filter(like="unit").min() > 20


def test_level_specific_slopes_have_standard_errors():
    assert fit_panel(make_panel(20, 41), "y ~ x * C(unit)").bse.notna().all()


@pytest.mark.parametrize(
    "names", list(combinations(["time", "groups", "weights", "absorb"], 2)), ids="+".join
)
@pytest.mark.filterwarnings("ignore:With only .* blocks")
def test_each_of_a_pair_of_arguments_has_an_effect_in_any_row_order(names):
    data = make_panel(12, 100, rho=0.7, shock=1.0).eval("w = 1 + unit % 3 + period % 2")
    data["site"] = data["unit"] // 2
    columns = {"time": "period", "groups": "site", "weights": "w", "absorb": "unit"}

    def compute_standard_error(rows, names):
        options = {name: columns[name] for name in names}
        return fit_panel(rows, "y ~ x", **options).infer(n_boot=400).bse["x"]

    with_both = compute_standard_error(data, names)
    # Draws that depend on row positions differ by their Monte Carlo error, about 5%.
    assert_allclose(compute_standard_error(data.sort_index(), names), with_both, rtol=0.15)
    assert all(compute_standard_error(data, [name]) != with_both for name in names)


def test_time_that_is_constant_within_groups_raises():
    with pytest.raises(errors.InputError, match=r"time has no effect.*omit groups"):
        fit_panel(make_panel(10, 30), "y ~ x", time="period", groups="period")
