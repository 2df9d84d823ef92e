"""A text summary fits in 100 terminal columns, and loses no text."""

import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import make_linear_data

from qrci import QuantReg, qmet
from qrci.results import Summary

pytestmark = pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")

WIDE, COMBINING = "\u6f22", "\u0301"
NAMES = {
    "short": ["a", "b", "c"],
    "long": ["A" * 300, "total income " * 23, "B_" * 150],
    "unicode": [WIDE * 150, f"e{COMBINING}" * 300, "two\nlines\tand a tab"],
}


def measure_width(line):
    """Return the terminal width of a line whose only non-ASCII characters are the two above."""
    return len(line) + line.count(WIDE) - line.count(COMBINING)


def count_characters(*texts):
    return Counter("".join("".join(texts).split()))


def assert_fits_without_loss(summary):
    text = summary.as_text()
    assert max(map(measure_width, text.splitlines())) <= 100
    assert "\t" not in text
    cells = [cell for row in (summary.header, *summary.rows) for cell in row]
    facts = [*summary.facts, *summary.facts.values()]
    content = "\n".join(line for line in text.splitlines() if not re.fullmatch("=+|-{3,}", line))
    expected = count_characters(summary.title, *facts, *cells, *summary.notes)
    assert expected <= count_characters(content)


def make_data(names, scale=1.0):
    y, X = make_linear_data(400, 3)
    return pd.Series(scale * y, name=f"y {names[0]}"), pd.DataFrame(X, columns=names)


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("tau_count", [1, 5, 19, 99])
def test_quantreg_summary_fits(names, tau_count):
    taus = np.arange(1, tau_count + 1) / (tau_count + 1)
    result = QuantReg(*make_data(NAMES[names])).fit(taus if tau_count > 1 else 0.5, se="ker")
    for options in ({}, {"stars": True}, {"stars": True, "digits": 17}):
        assert_fits_without_loss(result.summary(**options))


@pytest.mark.parametrize("scale", [1e-100, 1e100])
@pytest.mark.parametrize("tau", [0.5, [0.25, 0.5, 0.75]])
def test_summary_fits_in_extreme_units(scale, tau):
    result = QuantReg(*make_data(NAMES["long"], scale)).fit(tau, se="ker")
    for digits in (None, 17):
        assert_fits_without_loss(result.summary(digits=digits))


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("tau", [0.5, np.arange(1, 20) / 20])
def test_lasso_summary_fits(names, tau):
    result = QuantReg(*make_data(NAMES[names])).fit_regularized(tau, 0.001)
    assert_fits_without_loss(result.summary(digits=17))


def test_grouped_summary_fits_and_repeats_tau_in_each_panel(mixed_dtype_frame):
    result = QuantReg.from_formula("y ~ x + z", mixed_dtype_frame, by="g").fit([0.3, 0.6])
    summary = result.summary(digits=17, labels={"x": "X" * 300, "g": "G" * 300})
    assert_fits_without_loss(summary)
    text = summary.as_text()
    assert len(re.findall(r"^z +0\.3 ", text, re.M)) == len(re.findall("^ +tau ", text, re.M)) > 1


@pytest.mark.parametrize("names", ["long", "unicode"])
def test_marginal_test_summary_fits(names):
    y, X = make_data(NAMES[names])
    assert_fits_without_loss(qmet.marginal_test(y, X, np.arange(4, 37) / 40).summary())


def test_panels_reassemble_into_original_rows():
    header = ["tau", *(f"{k / 100:g}" for k in range(1, 100))]
    rows = [[name, *(f"{name}{k}" for k in range(99))] for name in ("first", "second")]
    lines = Summary("Title", {}, header, rows).as_text().splitlines()
    for label, *cells in (header, *rows):
        parts = [line.split()[1:] for line in lines if line.startswith(label)]
        assert len(parts) > 1
        assert [cell for part in parts for cell in part] == cells


def test_wide_and_combining_characters_are_aligned():
    rows = [[label, "1.0"] for label in (WIDE * 3, f"e{COMBINING}" * 5, "a\nb")]
    lines = Summary("Title", {}, ["", "coef"], rows).as_text().splitlines()
    assert {measure_width(line) for line in lines[1:]} == {13}


def test_wrapped_label_continues_beside_its_standard_error():
    rows = [["word " * 30, "1.0"], ["", "(0.1)"], ["next", "2.0"]]
    lines = Summary("Title", {}, ["tau", "0.5"], rows).as_text().splitlines()
    assert re.fullmatch(r"word.*1\.0\n  word.*\(0\.1\)\nnext +2\.0", "\n".join(lines[5:8]))


def test_table_of_exactly_100_columns_is_not_wrapped():
    summary = Summary("Title", {}, ["", "coef"], [["x" * 93, "1.00"]])
    assert f"{'x' * 93}   1.00" in summary.as_text().splitlines()


texts = st.lists(
    st.tuples(st.sampled_from(["a", "b-c", " ", "\n", "\t", WIDE, COMBINING]), st.integers(1, 90)),
    max_size=3,
).map(lambda runs: "".join(text * count for text, count in runs))


@given(st.data(), st.integers(1, 5))
def test_arbitrary_summary_fits(data, column_count):
    row = st.lists(texts, min_size=column_count, max_size=column_count)
    fields = (texts, st.dictionaries(texts, texts, max_size=3), row, st.lists(row, max_size=3))
    notes = data.draw(st.lists(texts, max_size=2))
    assert_fits_without_loss(Summary(*map(data.draw, fields), notes))
