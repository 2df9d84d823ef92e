"""The plot of a family of coefficients."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from qrci import QuantReg, errors, load, pool_imputations

EVENT_TERM = "C(event_time, Treatment(-1))"


@pytest.fixture(scope="module")
def events():
    rng, times = np.random.default_rng(0), np.tile([-10, -2, -1, 0, 3], 120)
    data = pd.DataFrame({"event_time": times, "treated": 1.0 * (np.arange(600) < 300)})
    return data.assign(
        y=(times >= 0) * data.treated + rng.normal(size=600),
        week=[f"week {time + 12}" for time in times],
        lead=1.0 * (times == -2),
        lag=1.0 * (times == 3),
    )


def fit_events(data, formula=f"y ~ {EVENT_TERM}", tau=0.5, **options):
    return QuantReg.from_formula(formula, data, **options).fit(tau, se="ker")


def get_series(figure, k=0):
    """Return the positions, estimates and bounds of the k-th tau."""
    intervals, points = figure.axes[0].lines[2 * k : 2 * k + 2]
    return *points.get_data(), intervals.get_ydata().reshape(-1, 3)[:, :2]


def get_reference_points(figure):
    lines = figure.axes[0].lines
    return [
        x for line in lines if str(line.get_mfc()) == "white" for x in line.get_xydata().tolist()
    ]


def get_tick_labels(figure):
    return [text.get_text() for text in figure.axes[0].get_xticklabels()]


def test_taus_are_dodged_about_the_levels_with_the_reference_at_zero(events):
    fits = fit_events(events, tau=[0.7, 0.3])
    figure = fits.plot_coefficients("event_time", alpha=0.1)
    positions = []
    for k, tau in enumerate([0.3, 0.7]):
        x, estimates, bounds = get_series(figure, k)
        assert_allclose(estimates, fits.params[tau][1:])
        assert_allclose(bounds, fits[tau].conf_int(0.1)[1:])
        positions.append(x)
    assert_allclose(np.mean(positions, axis=0), [-10, -2, 0, 3], atol=1e-12)
    assert (positions[0] < positions[1]).all()
    assert get_reference_points(figure) == [[-1, 0]]


def test_simultaneous_intervals_lie_between_pointwise_and_bonferroni(events):
    result = fit_events(events)
    upper = get_series(result.plot_coefficients(EVENT_TERM, simultaneous=True))[2][:, 1]
    assert (result.conf_int()[1][1:] * 1.01 < upper).all()
    assert (upper < result.conf_int(0.05 / 6)[1][1:]).all()


@pytest.mark.parametrize(
    ("formula", "references"),
    [
        ("y ~ C(event_time) * treated", [[-10, 0]]),
        ("y ~ C(event_time) + C(event_time):treated", []),
        ("y ~ C(event_time):treated | treated", [[3, 0]]),
    ],
)
def test_interaction_marks_the_level_without_a_column(events, formula, references):
    with warnings.catch_warnings(action="ignore", category=errors.QrciWarning):
        result = fit_events(events, formula, collinear="drop")
    figure = result.plot_coefficients("C(event_time):treated")
    assert get_tick_labels(figure) == ["-10", "-2", "-1", "0", "3"]
    assert get_reference_points(figure) == references


def test_string_levels_are_in_natural_order(events):
    figure = fit_events(events, "y ~ week").plot_coefficients("week")
    assert get_tick_labels(figure) == [f"week {k}" for k in (2, 10, 11, 12, 15)]
    assert get_reference_points(figure) == [[1, 0]]


def test_separate_dummies_are_drawn_in_order_or_at_numeric_labels(events):
    result = fit_events(events, "y ~ lead + lag")
    assert get_tick_labels(result.plot_coefficients(["lag", "lead"])) == ["lag", "lead"]
    figure = result.plot_coefficients(["lag", "lead"], labels={"lead": -2, "lag": 3}, reference=-1)
    assert_allclose(get_series(figure)[:2], [[-2, 3], result.params[["lead", "lag"]]])
    assert get_reference_points(figure) == [[-1, 0]]


def test_loaded_and_pooled_results_are_drawn(events, tmp_path):
    fits = [fit_events(events.assign(y=events.y * scale)) for scale in (1, 1.2)]
    fits[0].save(tmp_path / "fit.json")
    assert np.isnan(get_series(load(tmp_path / "fit.json").plot_coefficients(EVENT_TERM))[2]).all()
    pool_imputations(fits).save(tmp_path / "fit.json")
    figure = load(tmp_path / "fit.json").plot_coefficients(EVENT_TERM)
    assert_allclose(get_series(figure)[2], pool_imputations(fits).conf_int()[1:])
    assert get_reference_points(figure) == [[-1, 0]]


def test_dollar_signs_in_labels_stay_text_on_the_given_axes(events):
    figure, axis = plt.subplots()
    text = r"$\unknown_$"
    labels = {"y": text, "event_time": text, f"{EVENT_TERM}[T.3]": text}
    assert fit_events(events).plot_coefficients(EVENT_TERM, labels=labels, ax=axis) is figure
    figure.draw_without_rendering()
    assert axis.get_xlabel() == get_tick_labels(figure)[-1] == text


def test_reference_for_a_factor_raises(events):
    with pytest.raises(errors.InputError, match="by Treatment"):
        fit_events(events).plot_coefficients(EVENT_TERM, reference=0)
