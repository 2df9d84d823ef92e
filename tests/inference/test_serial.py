"""Serial dependence: block lengths, the Newey-West covariance, folds and time types."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracles import compute_nid_densities, compute_rank_scores
from scipy.signal import lfilter
from statsmodels.stats.sandwich_covariance import S_hac_simple

from qrci import QuantReg, errors
from qrci.inference.least_squares import fit_least_squares


def make_series(n, rho, seed=0):
    shocks = np.random.default_rng(seed).normal(size=(2, n + 100))
    x, e = lfilter([np.sqrt(1 - rho**2)], [1, -rho], shocks)[:, 100:]
    return pd.DataFrame({"x": x, "y": x + e, "t": np.arange(n)})


def build_model(data, **options):
    return QuantReg.from_formula("y ~ x", data, **options)


def test_covariance_matches_newey_west_ignoring_only_short_time_gaps():
    missing_times = [*range(40, 43), *range(100, 127)]
    data = make_series(330, 0.6).drop(missing_times).sample(frac=1, random_state=0)
    model = build_model(data, time="t")
    result, (y, X) = model.fit(0.3, block_length=6), (model.endog, model.exog)
    scores = np.zeros((330, 2))
    scores[data.t - 3 * (data.t > 40)] = compute_rank_scores(y, X, 0.3)[:, None] * X
    bread, G = np.linalg.inv(X.T * compute_nid_densities(y, X, 0.3) @ X), result.raw.n_groups
    expected = bread @ S_hac_simple(scores, nlags=5) @ bread * G / (G - 1)
    assert G == 16 + 34
    assert_allclose(result.cov_params(se="nid"), expected, 1e-7)


@pytest.mark.filterwarnings("ignore:With only .* blocks")
def test_default_covers_a_persistent_series_only_with_time():
    covered = []
    for seed in range(120):
        data = make_series(1000, 0.8, seed)
        intervals = [
            build_model(data, time=time).fit().conf_int(n_boot=49).loc["x"] for time in ("t", None)
        ]
        covered.append([lower < 1 < upper for lower, upper in intervals])
    with_time, without_time = np.mean(covered, axis=0)
    assert with_time >= 0.89
    assert without_time < 0.88


@pytest.mark.parametrize(
    "convert_time",
    [
        lambda t: 1e9 + 0.25 * t,
        lambda t: pd.date_range("1990-01-01", periods=len(t), freq="MS"),
        lambda t: pd.date_range("2020-03-20", periods=len(t), freq="30min", tz="Europe/Oslo"),
        lambda t: pd.period_range("1950Q1", periods=len(t), freq="Q"),
        lambda t: pd.date_range("2001-01-01", periods=len(t)).date,
        lambda t: pd.to_timedelta(t, "h"),
        lambda t: pd.Categorical.from_codes(t, [f"w{i}" for i in t], ordered=True),
        lambda t: t.astype("Int64"),
        lambda t: 192001 + t // 12 * 100 + t % 12,
        lambda t: pd.Categorical.from_codes(t, (t + 300) % 600, ordered=True),
    ],
)
def test_intervals_are_invariant_to_time_type_and_row_order(convert_time):
    data = make_series(600, 0.5)
    expected = build_model(data, time="t").fit(0.37).conf_int(n_boot=49)
    shuffled = data.assign(t=convert_time(data.t)).sample(frac=1, random_state=0)
    assert_allclose(build_model(shuffled, time="t").fit(0.37).conf_int(n_boot=49), expected)


def test_block_length_exceeds_the_season_when_adjacent_rows_are_independent():
    data = pd.concat(make_series(125, 0.7, h).assign(t=np.arange(h, 3000, 24)) for h in range(24))
    assert build_model(data, time="t").fit().raw.dependence.block_length > 3 * 24


def test_blocks_are_nested_in_few_series_and_equal_many_series():
    data = make_series(1200, 0.5)
    few_series = build_model(data, time=data.t % 400, groups=data.t // 400).fit()
    assert (data.t // 400).groupby(few_series.raw.groups).nunique().max() == 1
    assert "periods" in few_series.summary("ker").facts["Blocks in time"]
    many_series = build_model(data, time=data.t % 40, groups=data.t // 40).fit()
    assert_allclose(many_series.bse, build_model(data, groups=data.t // 40).fit().bse)


def test_summary_reports_correlated_adjacent_rows():
    def has_correlation_note(data, **options):
        text = build_model(data, **options).fit().summary("ker").as_text()
        return "pass time=" in text.replace("\n", " ")

    assert has_correlation_note(data := make_series(1000, 0.6))
    assert not has_correlation_note(data, time="t")
    assert not has_correlation_note(data.sample(frac=1, random_state=0))
    assert not has_correlation_note(make_series(1000, 0).sort_values("y"))


def test_folds_are_contiguous_in_time():
    data = make_series(100, 0.5).sample(frac=1, random_state=0)
    fit = build_model(data, time=data.t // 2).fit().raw
    held_out = fit.dependence.assign_folds(fit.problem, 5, np.arange(100), None)
    assert held_out.argmax(axis=0).tolist() == (data.t // 20).tolist()
    model = build_model(data, time="t")
    assert model.fit_regularized().selected == ["x"]
    assert model.fit().prediction_interval(alpha=0.2).notna().all(axis=None)


def test_invalid_uses_of_time_raise():
    data = make_series(300, 0)
    with pytest.raises(errors.InferenceError, match="this model has time"):
        build_model(data, time="t").fit().infer("pwy")
    with pytest.raises(errors.InputError, match="to_datetime"):
        build_model(data, time=data.t.astype(str))
    with pytest.raises(errors.InputError, match="has time="):
        build_model(data).fit(block_length=3)
    with pytest.raises(errors.InferenceError, match="at least two blocks"):
        build_model(data, time="t").fit(block_length=300).infer()


@pytest.mark.parametrize("is_clustered", [False, True])
def test_least_squares_interval_matches_statsmodels_robust_interval(is_clustered):
    data, w, groups = make_series(200, 0.5), np.linspace(1, 4, 200), np.arange(200) // 8
    fit = build_model(data, weights=w, groups=groups if is_clustered else None).fit().raw
    options = (
        {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
        if is_clustered
        else {"cov_type": "HC1"}
    )
    expected = sm.WLS(fit.y, fit.X, w).fit(use_t=True, **options)
    assert_allclose(
        fit_least_squares(fit, 0.1), np.column_stack([expected.params, expected.conf_int(0.1)])
    )
