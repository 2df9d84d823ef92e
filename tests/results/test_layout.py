"""The summary and plot options that select, label and format terms."""

import pytest

from qrci import QuantReg, errors

LABELS = {"y": "Pay & tips", "x": "Age_$", "g": "Region", "unused": "?"}


@pytest.fixture
def model(mixed_dtype_frame):
    return QuantReg.from_formula("y ~ x + C(g) + z + x:C(g)", mixed_dtype_frame)


def get_row_labels(summary):
    return [row[0] for row in summary.rows if row[0]]


def test_rows_follow_terms_order_or_put_dummies_last(model):
    result = model.fit(se="nid")
    assert get_row_labels(result.summary())[:4] == ["Intercept", "x", "z", "C(g)[T.b]"]
    summary = result.summary(terms=["z", "g", "x"], drop="C(g)[T.b]")
    assert get_row_labels(summary) == ["z", "C(g)[T.c]", "x"]
    assert "Fitted, but not shown: 'Intercept', 'C(g)[T.b]', 'x:C(g)'." in summary.notes


@pytest.mark.parametrize("tau", [0.5, [0.4, 0.6]])
def test_variable_labels_apply_to_dummies_and_interactions(model, tau):
    summary = model.fit(tau).summary("ker", labels=LABELS)
    assert {"Age_$", "Region: b", "Age_$ x Region: c"} <= set(get_row_labels(summary))
    assert "Pay &amp; tips" in summary.as_html()
    assert r"Age\_\$ x Region: c" in summary.as_latex()


def test_stars_match_pvalues_and_digits_set_decimal_places(model, mixed_dtype_frame):
    result = model.fit(se="nid")
    for name, coef, *_ in result.summary(stars=True, digits=2).rows:
        stars = sum(result.pvalues[name] < level for level in (0.1, 0.05, 0.01))
        assert coef.strip() == f"{result.params[name]:.2f}" + "*" * stars
    small_scale_summary = (
        QuantReg.from_formula("I(y / 1e6) ~ x", mixed_dtype_frame).fit().summary("nid", digits=2)
    )
    assert small_scale_summary.rows[1][1].endswith("e-06")


def test_plots_apply_labels_and_draw_least_squares_band(model):
    path = model.fit([0.4, 0.6], se="ker")
    [axis] = path.plot("x", labels=LABELS).axes
    assert (axis.get_title(), len(axis.patches)) == ("Age_$", 1)
    [axis] = path.plot_fit("x", labels=LABELS, rearrange=True).axes
    assert (axis.get_xlabel(), axis.get_ylabel()) == ("Age_$", "Pay & tips")
    assert path[0.4].compare(["ker"]).plot("x", labels=LABELS).axes[0].get_title() == "Age_$"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": "w"}, "Unknown term 'w'"),
        ({"terms": "x", "drop": "x"}, "nothing to show"),
        ({"labels": {"X": "Age"}}, "None of the labels"),
        ({"labels": ["Age"]}, "must be a dict"),
        ({"digits": -1}, "digits.* must be .*(whole number|integer)"),
    ],
)
def test_invalid_option_raises_input_error(model, options, message):
    with pytest.raises(errors.InputError, match=message):
        model.fit().summary("nid", **options)


def test_latex_typesets_greek_and_splits_wide_table_into_panels(model):
    latex = model.fit([0.2, 0.3, 0.4, 0.6, 0.7]).summary("ker", labels={"x": "\u0394x"}).as_latex()
    assert r"$\Delta$x &" in latex
    headers = [line for line in latex.splitlines() if line.startswith("tau &")]
    assert len(headers) > 1
    assert sum(line.count("&") for line in headers) == 5
