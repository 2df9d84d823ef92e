"""An additive formula's syntax, random factors, collinearity, new rows and saved state."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from additive_formulas import encode_design, make_frame, read_additive, read_smooth, reload_design
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from qrci import QuantReg, errors
from qrci._data.smooth_terms import get_smooth_terms
from qrci._formula.formula import evaluate_term
from qrci._io.design_codec import decode_effects, decode_spec


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("s(x) + w", ["Intercept", "w", "s(x)"]),
        ("0 + s(log(x), k=5)", ["s(log(x))"]),
        ("0 + s(x, cyclic=(0, 2))", ["s(x)"]),
        ("s(x, by=g)", ["Intercept", "g", "s(x, by=g)[f]", "s(x, by=g)[m]"]),
        ("C(g) + s(x, by=g)", ["Intercept", "C(g)", "s(x, by=g)[f]", "s(x, by=g)[m]"]),
        ("(1 | g) + s(x, by=g)", ["Intercept", "s(x, by=g)[f]", "s(x, by=g)[m]"]),
        ("s(x, by=None) + s(x, by=w)", ["Intercept", "s(x)", "s(x, by=w)"]),
        ("(1|subject)", ["Intercept"]),
        ("0 + (1|subject) + w", ["w"]),
        ("(1|subject) - 1 + w", ["w"]),
        ("I((x > 1) | (z > 1)) + (1 | g)", ["Intercept", "I((x > 1) | (z > 1))"]),
    ],
)
def test_formula_has_the_expected_terms(terms, expected):
    data = read_additive(terms)
    assert list(data.design_spec.terms) == expected
    assert len(set(data.names)) == data.X.shape[1]
    assert data.require_full_rank() is data
    assert_allclose(data.X @ data.constant_coef, "Intercept" in expected)


def test_options_read_the_callers_scope():
    scope = {"size": np.int64(7), "s": print, "c": 3, "strength": 2}
    term = read_smooth("s(x, k=size, cyclic=c(0, 3 * np.pi), smoothing=strength)", scope=scope)[1]
    assert (term.columns, term.smoothing, term.ranges) == (slice(1, 7), 2.0, ((0, 3 * np.pi),))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("s(g)", "In s(g), 'g' must be numeric, but has the levels 'f'"),
        ("s(C(hour))", "'C(hour)' must be numeric"),
        ("s(x.astype(str))", "In s(x.astype(str)): 'x.astype(str)' contains numbers stored as"),
        ("s(x > 1)", "'x > 1' must be numeric"),
        ("s(poly(x, 2))", "'poly(x, 2)' must be one column; got 2"),
        ("s(0 * x + 3)", "is the constant 3"),
        ("s(x, by=0 * x + 3)", "is the constant 3. Omit by"),
        ("s(hour % 3)", "has 3 distinct values, and a smooth requires at least 4"),
        ("s(hour, cyclic=(0, 2))", "wrapped to (0.0, 2.0), has 2 distinct values"),
        ("s(subject, k=16)", "has 15 distinct values, fewer than k=16"),
        ("s(subject, by=subject == 3)", "[True], 'subject' has 1 distinct values"),
        ("s(log(z))", "In s(log(z)), 'log(z)' is undefined (NaN)"),
        ("s(xx)", "no column 'xx'"),
        ("s(x, shape='convex', cyclic=(0, 1))", "shape='convex' contradicts cyclic=(0, 1)"),
        ("s(x, shape=('convex', 'concave'))", "shape=('convex', 'concave') is contradictory"),
        ("s(x, shape='incresing')", "In s(x), the shape 'incresing' is unknown"),
        ("s(x, shape=increasing)", "shape=increasing cannot be computed"),
        ("s(x, penalty='l1')", "the penalty 'l1' is unknown"),
        ("s(x, cyclic=True)", "cyclic must be finite numbers (low, high)"),
        ("s(x, cyclic=(24, 0))", "got (24, 0)"),
        ("s(x, z, shape='convex')", "In s(x, z), shape='convex' is not supported"),
        ("s(x, z, cyclic=(0, 1))", "cyclic=(0.0, 1.0) is not supported"),
        ("s(x, z, penalty='total_variation')", "penalty='total_variation' is not supported"),
        ("s(x, k=3)", "k must be an integer of at least 4"),
        ("s(x, k=5.5)", "got 5.5"),
        ("s(x, k=(5, 5))", "got (5, 5)"),
        ("s(x, smoothing=0)", "smoothing must be a positive, finite number or None; got 0"),
        ("s(x, smoothing=np.nan)", "got nan"),
        ("s(x, smoothing='1')", "got '1'"),
        ("s(x, bs='cr')", "the option 'bs' is unknown"),
        ("s(x, 10)", "10 is not a column"),
        ("s(x, by='g')", "'g' is not a column"),
        ("s()", "1 or 2 variables; got 0"),
        ("s(x, z, w)", "1 or 2 variables; got 3"),
        ("s(x, x)", "must differ"),
        ("s(x) + s( x )", "same smooth twice: s(x) and s(x)"),
        ("s(x) + s(x, k=5)", "same smooth twice: s(x) and s(x, k=5)"),
        ("s(x, z) + s(z, x)", "same smooth twice"),
        ("s(x, by=g) + s(x, by=C(g))", "same smooth twice"),
        ("s(x) * g", "cannot be in the interaction s(x):g"),
        ("I(2 * s(x))", "'I(2 * s(x))' contains one"),
        ("s(s(x))", "'s(x)' contains one"),
        ("s(x, z, k=50)", "2,499 of them in s(x, z), which exceeds the limit of 2,000"),
        ("s(x) | g", "Write + (1 | g) for random intercepts, or + C(g)"),
        ("(x | g)", "Random slopes, as in (x | g)"),
        ("(1 + x || g)", "Write (1 | g)"),
        ("x:(1 | g)", "(1 | g) must be a separate term"),
        ("x * (z + (1 | g) + w)", "(1 | g) must be a separate term"),
        ("(1 | )", "followed by a factor"),
        ("(1 | g) + (1|g)", "has (1 | g) twice"),
        ("(1 | g:hour) + (1 | hour:g)", "has (1 | hour:g) twice"),
        ("(1 | log(x))", "must be a column"),
        ("(1 | site)", "(1 | site) requires at least 2 levels, but the only one is 'a'"),
        ("(1 | row)", "(1 | row) has one row in each of its 120 levels"),
    ],
)
def test_invalid_term_raises_with_its_name_and_value(terms, message):
    with pytest.raises(errors.InputError, match=re.escape(message)):
        read_additive(terms, make_frame().assign(site="a", row=range(120)))


@pytest.mark.parametrize("terms", ["s(x)", "x + (1 | g)", "(1 | g:hour)"])
def test_linear_model_names_the_additive_class(terms):
    with pytest.raises(errors.InputError, match=r"qrci\.AdditiveQuantReg"):
        QuantReg.from_formula(f"y ~ {terms}", make_frame())


def test_linear_model_calls_a_user_defined_s():
    s, frame = np.sqrt, make_frame()
    assert_array_equal(QuantReg.from_formula("y ~ s(x)", frame).exog[:, 1], s(frame.x))


def test_no_factor_is_absorbed_as_fixed():
    frame = make_frame(400).assign(unit=np.arange(400) % 150)
    data = read_additive("s(x) + C(unit)", frame)
    assert (data.X.shape[1], list(data.absorbed)) == (169, [])
    with pytest.raises(errors.InputError, match="cannot use absorb="):
        read_additive("s(x)", absorb="g")


def test_random_factors_keep_the_intercept_and_the_columns_constant_in_a_level():
    frame = make_frame()
    data = read_additive("subject + (1 | subject) + (1 | g / subject)", frame)
    assert data.names == ["Intercept", "subject"]
    assert [factor.name for factor in data.absorbed] == ["subject", "g", "g:subject"]
    assert all(factor.is_random for factor in data.absorbed)
    assert_array_equal(data.problem.levels[2], frame.groupby(["g", "subject"]).ngroup())
    data.design_spec.require_no_effects("get_prediction")
    assert data.select_rows(np.arange(60)).require_full_rank().has_full_rank


@pytest.mark.parametrize("get_spec", [lambda data: data.design_spec, reload_design])
def test_unseen_missing_or_absent_level_has_the_extra_code(get_spec):
    spec = get_spec(read_additive("s(x) + (1 | subject) + (1 | g:subject)"))
    new = pd.DataFrame({"x": 1.0, "subject": [3, 99, None, 3], "g": ["f", "f", "f", "other"]})
    cell, count = spec.absorbed[1].levels.get_loc(("f", 3)), len(spec.absorbed[1].levels)
    rows = spec.read_rows(new)
    assert_array_equal(rows.levels, [[3, 15, 15, 3], [cell, count, count, count]])
    assert rows.invalid_mask is None
    assert_array_equal(spec.read_rows(new.drop(columns="g")).levels, [[3, 15, 15, 3], [count] * 4])
    for population in (new[["x"]], new.assign(subject=None), new.assign(subject="new")):
        assert_array_equal(spec.read_rows(population).levels, [[15] * 4, [count] * 4])
    with pytest.raises(errors.InputError, match="has the label '3' of dtype"):
        spec.read_rows(new.assign(subject="3"))
    assert len(decode_effects([[0.0] * 16], spec.absorbed[:1])[0]) == 16


@pytest.mark.parametrize(
    ("terms", "message", "dropped"),
    [
        ("x + w + s(x)", r"'x' is collinear: .* of 's\(x\)', 'Intercept'", ["x"]),
        ("w + s(x, by=w) + (1 | g)", r"'w' is collinear: .* of 's\(x, by=w\)'\.", ["w"]),
        ("x * z + s(x, z)", r"'x' is collinear", ["x", "z", "x:z"]),
        ("w + I(2 * w) + (1 | g)", r"'I\(2 \* w\)' is collinear", ["I(2 * w)"]),
        ("s(x) + s(2 * x)", r"'s\(2 \* x\)' is collinear.*Remove one of the smooths", None),
        ("s(x) + s(x, z)", r"s\(x\) and s\(x, z\) are collinear.* of 'x'", None),
        ("s(x) + s(x, by=g)", r"s\(x\) and s\(x, by=g\) are collinear", None),
        ("s(pmax(z, 0), pmax(-z, 0))", r"is collinear|is zero in every row", None),
    ],
)
def test_collinearity_is_checked_among_unpenalized_directions(terms, message, dropped):
    frame = make_frame()
    for policy in ("raise", "keep") if dropped else ("raise", "drop"):
        with pytest.raises(errors.CollinearityError, match=message):
            read_additive(terms, frame, policy)
    if dropped:
        data = read_additive(terms, frame, "drop").require_full_rank()
        assert data.dropped == dropped
        new = frame.assign(x=frame.x * 3 - 2)
        for spec in (data.design_spec, reload_design(data)):
            assert_array_equal(spec.read_rows(frame).X, data.X)
            assert spec.read_rows(new).invalid_mask is None
            for term in get_smooth_terms(spec.encoder):
                assert range(data.X.shape[1])[term.columns] == spec.terms[term.name]


def test_penalized_columns_may_outnumber_the_rows():
    data = read_additive("s(x) + s(z) + I(x**2) + (1 | subject)", make_frame(30))
    assert data.require_full_rank().X.shape == (30, 40)
    with pytest.raises(errors.CollinearityError):
        data.select_rows(np.arange(3)).require_full_rank()


def test_float32_shares_are_collinear_with_the_intercept():
    frame = make_frame()
    frame["a"] = (frame.x / (1 + frame.x)).astype(np.float32)
    frame["b"] = (1 / (1 + frame.x)).astype(np.float32)
    assert read_additive("a + b + s(z)", frame, "drop").dropped == ["b"]


def test_missing_or_undefined_argument_gives_a_nan_row():
    spec = read_additive("s(log(x), by=g) + s(z, cyclic=(0, 1))").design_spec
    new = pd.DataFrame({"x": [1e9, None, 0, 1], "g": "f", "z": [0, 0, 0, np.inf]})
    with pytest.warns(errors.PredictionWarning, match="NaN for 2 of 4 rows"):
        assert_array_equal(np.isnan(spec.read_rows(new).X).all(axis=1), [False, True, True, True])
    with pytest.raises(errors.InputError, match="the level 'other'"):
        spec.read_rows(new.assign(g="other"))


def test_evaluate_term_requires_a_column_for_each_variable():
    data, term = read_smooth("s(x, z)")
    with pytest.raises(errors.InputError, match=r"shape \(m, 2\); got \(3,\)"):
        evaluate_term(data.encoder, term, [1, 2, 3])


@pytest.mark.parametrize(
    "terms",
    [
        "w + s(log(x), by=g, shape=('increasing', 'convex'), smoothing=2) + (1 | subject)",
        "s(x, z, k=(4, 5)) + s(hour, cyclic=(0.5, 24.5), by=w)",
        "s(center(x), penalty='total_variation', by=z > 0)",
    ],
)
def test_saved_or_pickled_design_is_identical(terms):
    data = read_additive(terms)
    new = make_frame(50).assign(x=lambda frame: 3 * frame.x)
    specs = [reload_design(data), data.design_spec]
    for spec in (specs[0], *pickle.loads(pickle.dumps(specs))):
        assert_array_equal(spec.read_rows(make_frame()).X, data.X)
        assert_array_equal(spec.read_rows(new).X, data.design_spec.read_rows(new).X)
        assert_equal(get_smooth_terms(spec.encoder), get_smooth_terms(data.encoder))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("bases", 0, "knots"), [0, 0.7, 0.3, 1], "do not increase"),
        (("bases", 0, "knots"), [0, 0.3, 0.7, 2], "unit interval"),
        (("bases", 0, "knots"), [0], "too few"),
        (("bases", 0, "knots"), [0, 1], "has the shape"),
        (("bases", 0, "bounds"), [1, 1], "invalid bounds"),
        (("means",), None, "has the shape"),
        (("means", 0, 0), None, "missing or infinite"),
        (("levels",), ["f"], "do not match"),
        (("variables",), ["g"], "do not match"),
        (("shape",), ["wiggly"], "is unknown"),
        (("smoothing",), -1, "must be a positive"),
    ],
)
def test_damaged_smooth_is_rejected_on_load(path, value, message):
    record = encode_design(read_additive("s(x, k=6, by=g)"))
    parent = record["encoder"]["smooths"][0]
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    with pytest.raises(ValueError, match=message) as caught:
        decode_spec(record, {})
    # The reader reports any other ValueError as a damaged file.
    assert not isinstance(caught.value, errors.InputError)


def test_wrong_dropped_count_is_rejected_on_load():
    record = encode_design(read_additive("s(x)"))
    record["encoder"]["dropped_count"] = 1
    with pytest.raises(ValueError, match="dropped columns"):
        decode_spec(record, {})
