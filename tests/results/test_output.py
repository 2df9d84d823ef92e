"""Summaries, plots, and tables from third-party packages."""

import html
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import METHODS, make_linear_data
lazy from maketables import ETable
lazy from stargazer.stargazer import Stargazer
lazy from statsmodels.iolib.summary2 import summary_col

from qrci import QuantReg, errors, inference, interop, qmet, simulation

MARKUP_NAMES = ["<b>a&b</b>", "_50%_$x^$", r"[\c]#{~}"]


@pytest.fixture
def markup_data():
    y, X = make_linear_data(200, 3)
    return pd.Series(y, name="$y_$ & <i>"), pd.DataFrame(X, columns=MARKUP_NAMES)


def test_summary_reports_method_level_and_bandwidth(engel_model):
    summary = engel_model.fit().summary(se="nid", alpha=0.1)
    for rendered in (str(summary), summary._repr_html_(), summary.as_latex().replace("\\%", "%")):
        for text in ("nid", "90%", "0.1574 (Hall-Sheather)", "Rows dropped", "0.5602", "0.02828"):
            assert text in rendered


def test_fit_sets_the_default_method(engel_model):
    assert engel_model.fit(se="ker").bse.equals(engel_model.fit().infer("ker").bse)
    assert engel_model.fit([0.3, 0.5], se="ker")[0.1 + 0.2].infer().name == "ker"
    assert engel_model.fit().infer().method == inference.Boot()


@pytest.mark.parametrize("tau", [0.5, [0.3, 0.6]])
def test_names_are_escaped_in_html_and_latex(markup_data, tau):
    summary = QuantReg(*markup_data).fit(tau).summary("nid")
    assert "<b>a" not in summary.as_html()
    assert all(
        html.escape(name) in summary.as_html() for name in [*MARKUP_NAMES, markup_data[0].name]
    )
    latex = summary.as_latex()
    assert r"\textless{}b\textgreater{}a\&b" in latex
    assert r"{[}\textbackslash{}c{]}\#\{\textasciitilde{}\}" in latex
    assert not re.search(r"(?<!\\)[_%$#^~]", latex)


def test_names_are_literal_text_in_every_plot(markup_data):
    y, X = markup_data
    model = QuantReg(y, X)
    figures = [
        model.fit([0.3, 0.6]).plot(se="nid"),
        model.fit().plot_fit(MARKUP_NAMES[1]),
        model.fit().compare(["nid", "riid"]).plot(),
        qmet.marginal_test(y, X).plot(),
        qmet.forward_select(y, X).plot(),
        simulation.coverage(model.fit(), ["ker"], reps=5).plot(term=MARKUP_NAMES[1]),
    ]
    for figure in figures:
        figure.canvas.draw()  # would raise if "$x^$" were parsed as math text
        assert any(MARKUP_NAMES[1] in text.get_text() for text in figure.findobj(plt.Text))


def test_coefficient_plot_draws_path_band_and_least_squares(engel_model):
    path, (figure, axis) = engel_model.fit([0.7, 0.3, 0.5]), plt.subplots()
    assert path.plot("income", se="nid", ax=axis) is figure
    assert_allclose(axis.lines[0].get_ydata(), path.params.loc["income"].sort_index())
    assert_allclose(
        axis.lines[1].get_ydata(), np.polyfit(engel_model.exog[:, 1], engel_model.endog, 1)[0]
    )
    band, bounds = axis.collections[0].get_paths()[0].vertices[:, 1], path.conf_int(se="nid")
    assert_allclose(np.unique(band), np.unique(bounds.xs("income", level="term")))
    with pytest.raises(errors.InputError, match="2 panels"):
        path.plot(ax=axis)


def test_plot_fit_fixes_other_variables_at_typical_values(wages):
    result = QuantReg.from_formula("wage ~ np.log(age) + region", wages).fit()
    x, y = result.plot_fit().axes[0].lines[0].get_data()
    new_data = pd.DataFrame({"age": x, "region": wages.dropna().region.mode()[0]})
    assert_allclose(y, result.predict(new_data))


def test_compare_matches_conf_int_of_each_method(engel_model):
    result = engel_model.fit()
    table = result.compare()
    assert list(table.loc["income"].index) == METHODS
    for se in METHODS:
        assert_allclose(table.xs(se, level="method")[["lower", "upper"]], result.conf_int(se=se))


@pytest.fixture
def quartile_results(wages):
    return list(QuantReg.from_formula("wage ~ school + region", wages).fit([0.25, 0.75], se="nid"))


def test_summary_col_reports_standard_errors(quartile_results):
    text = summary_col(quartile_results, stars=True, model_names=["low", "high"]).as_text()
    assert all(f"({result.bse['school']:.4f})" in text for result in quartile_results)


def test_stargazer_reports_standard_errors_and_quantiles(quartile_results):
    interop.register_stargazer()
    interop.register_stargazer()
    table = Stargazer(quartile_results)
    for text in (table.render_html(), table.render_latex()):
        assert all(f"({result.bse['school']:.3f})" in text for result in quartile_results)
        assert len(re.findall(r"Quantile\D+0.25\D+0.75\D+Method\W.*?nid.*?nid", text, re.S)) == 1


def test_maketables_reports_standard_errors_and_intervals(quartile_results):
    interop.register_maketables()
    text = ETable(quartile_results, coef_fmt="b:.3f (se:.3f) [ci95l:.3f]").make(type="tex")
    for result in quartile_results:
        assert f"({result.bse['school']:.3f}) [{result.conf_int().loc['school', 0]:.3f}]" in text
    assert re.search(r"Quantile & 0.25 & 0.75.*Method & nid & nid.*Pseudo", text, re.S)
    assert "& - &" not in text


def test_model_data_frame_has_the_fitted_rows_and_all_columns(wages):
    """marginaleffects groups and weights by columns that the formula does not name."""
    wages["mixed_types"] = [1.5, "n/a"] * 450
    model = QuantReg.from_formula("wage ~ school + age", wages)
    expected = wages.dropna(subset=["wage", "school", "age"])
    assert_allclose(model.data.frame[["wage", "w"]], expected[["wage", "w"]])
    assert list(model.data.frame["region"]) == list(expected["region"])


def test_rank_interval_summary_omits_standard_error_note(engel_model):
    path = engel_model.fit([0.4, 0.6])
    assert path.summary("rnid").notes[0] == "Intervals are in brackets."
    assert "in parentheses" in path.summary("nid").notes[0]


def test_design_info_and_predict_reproduce_marginaleffects_slope(wages):
    result = QuantReg.from_formula("wage ~ school + I(age / 10) + region", wages).fit(se="nid")
    model, frame = result.model, result.model.data.frame
    _, X = model.data.design_info(frame)
    _, X_older = model.data.design_info(frame.assign(age=frame["age"] + 1))
    gradient = (X_older - X).mean(axis=0)
    slope = [gradient @ result.params, np.sqrt(gradient @ result.cov_params() @ gradient)]
    assert_allclose(slope, [result.params["I(age / 10)"] / 10, result.bse["I(age / 10)"] / 10])
    assert result.df_resid == len(frame) - len(result.params)
    assert_allclose(model.predict(result.params.to_numpy(), X), result.fittedvalues)
