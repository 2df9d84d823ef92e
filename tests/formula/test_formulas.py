"""Formula evaluation, against R, patsy and direct arithmetic, and the errors for invalid terms."""

import copy
import math
import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_base_frame

from qrci import QuantReg, errors
from qrci._formula.formula import Formula
from qrci._io.formula_codec import SavedFormula, encode_formula


def build_design(terms, data):
    return QuantReg.from_formula(f"y ~ {terms}", data).exog[:, 1:]


# From R 4's splines and quantreg 6.1: the coefficients, and predictions at x = 0.5 and 1.01.
@pytest.mark.parametrize(
    ("terms", "coef", "predictions"),
    [
        (
            "bs(x, df=5)",
            [1.762436234, -0.9973221467, -0.091567215, 0.7552775446, 0.4493671815, 1.590243105],
            [2.054824711, 3.493801541],
        ),
        ("ns(x, 3)", [1.231459477, 1.144535742, 1.650329813, 1.573907397], [1.9150742, 2.9184709]),
        (
            "ns(x, knots=c(0.3, 0.6))",
            [1.235865035, 1.172429298, 1.493255569, 1.571712835],
            [1.94551302, 2.849881737],
        ),
        ("poly(x, 3)", [1.9840506, 7.9375511, 0.8174124528, -0.52868548], [1.914162, 3.0001737]),
        ("poly(x, 2, raw=TRUE)", [1.14518628, 1.141448929, 0.7615749507], [1.9063045, 3.0749323]),
        (
            "log(x) + sqrt(x) + exp(z)",
            [-3.328388506, -1.101818321, 6.354073126, -0.01466970491],
            [1.913672248, 3.031742793],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::qrci.errors.PredictionWarning")
def test_r_functions_match_r_coefficients_and_predictions(terms, coef, predictions):
    result = QuantReg.from_formula(
        f"y ~ {terms}", make_base_frame(200).assign(z=lambda d: np.sin(d.i))
    ).fit()
    assert_allclose(result.params, coef, rtol=1e-6)
    assert_allclose(result.predict({"x": [0.5, 1.01], "z": 0}), predictions, rtol=1e-6)


@pytest.mark.parametrize(
    "terms",
    [
        "I(k & 1)",
        "I(table[k])",
        "I(table[k - 1] * x)",
        "k.astype('category')",
        "k.map({1: 'p', 2: 'p', 3: 'q', 4: 'q', 5: 'r'})",
        "C(k % 2):x",
        "C(k, Treatment(3)) + C(g, Treatment(1))",
        "C(k, Sum) * center(x)",
        "bs(x, 4, degree=2) + bs(z, knots=[0], degree=1)",
        "bs(x, 3, degree=0)",
        "cr(x, df=4, lower_bound=None, constraints='center')",
        "I(a * b) + I(~a)",
        "te(cr(x, 3), cc(z, 3), constraints='center')",
        "standardize(np.log(x)) + center(center(z) ** 2)",
        "I(a & ~b) + I(a ^ b)",
        "g.str.upper()",
        "(x + z + k)**2 - x:z",
    ],
)
def test_design_matches_patsy(mixed_dtype_frame, terms):
    table = np.array([0.0, 3, 1, 4, 1, 5])  # noqa: F841
    model, expected = (
        QuantReg.from_formula(f"y ~ {terms}", mixed_dtype_frame),
        patsy.dmatrix(terms, mixed_dtype_frame),
    )
    assert model.exog_names == expected.design_info.column_names
    assert_allclose(model.exog, expected, atol=1e-12)
    assert_allclose(model.fit().predict(mixed_dtype_frame[5:8]), model.fit().predict()[5:8])


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("I(a + b)", lambda d: 1 * d.a + 1 * d.b),
        ("I((x > 3) + (z > 0) - (k > 2))", lambda d: 1 * d.a + 1 * d.b - 1 * (d.k > 2)),
        ("I(-a)", lambda d: -1 * d.a),
        ("I((1000 * k)**9)", lambda d: (1000.0 * d.k) ** 9),
        ("center((1000 * k)**9)", lambda d: (1e3 * d.k) ** 9 - ((1e3 * d.k) ** 9).mean()),
        ("I(k**-1)", lambda d: 1 / d.k),
        ("I(big % 4)", lambda d: d.k % 4),
        ("I(big**2)", lambda d: (d.k * 2.0**60) ** 2),
        ("log(big)", lambda d: np.log(d.k * 2.0**60)),
        ("log(x, 2)", lambda d: np.log2(d.x)),
        ("x.apply(lambda v: v % 2)", lambda d: d.x % 2),
        ("np.add(a, b)", lambda d: 1 * d.a + 1 * d.b),
        ("exp(a)", lambda d: np.exp(1.0 * d.a)),
        ("np.where(k.astype(str) == '1', 0, z)", lambda d: d.z * (d.k > 1)),
        ("log10(x)", lambda d: np.log10(d.x)),
        ("pmax(x - 3, 0)", lambda d: (d.x - 3).clip(0)),
        ("ifelse(a, x, 0)", lambda d: d.x * d.a),
        ("factor(k > 2)", lambda d: d.k > 2),
    ],
)
def test_integer_and_boolean_arithmetic_matches_real_arithmetic(mixed_dtype_frame, terms, expected):
    actual = build_design(terms, mixed_dtype_frame.assign(big=mixed_dtype_frame.k * (2**60 + 1)))
    assert_allclose(actual[:, 0], expected(mixed_dtype_frame), rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("Sepal.Length", "Sepal.Length"),
        ("Sepal.Length", "Sepal.Length.abs()"),
        ("\u00b5g", "\u00b5g"),
        ("\u00b5g", "I(Q('\u00b5g') / 2 + \u00b5g / 2)"),
        (0, "Q(0)"),
        ("log", "exp(log(log))"),
        ("I", "I(I)"),
        ("Q", "Q('Q')"),
    ],
)
def test_column_can_have_any_name(mixed_dtype_frame, name, term):
    data = mixed_dtype_frame.rename(columns={"x": name})
    result = QuantReg.from_formula(f"y ~ {term}", data).fit()
    assert_allclose(result.model.exog[:, 1], mixed_dtype_frame.x)
    assert_allclose(result.predict(data[:2]), result.predict()[:2])


def test_only_user_defined_functions_shadow_library_functions(mixed_dtype_frame):
    C, log, sqrt, bs = 2.0, "a logger", math.sqrt, patsy.bs  # noqa: F841

    def exp(x):
        return 10 * x

    model = QuantReg.from_formula(
        "y ~ 0 + C(a) + I(C * log(x)) + sqrt(x) + exp(z)", mixed_dtype_frame
    )
    assert_allclose(
        model.exog[:, 2:],
        np.column_stack(
            [
                2 * np.log(mixed_dtype_frame.x),
                np.sqrt(mixed_dtype_frame.x),
                10 * mixed_dtype_frame.z,
            ]
        ),
    )
    with pytest.warns(errors.PredictionWarning):
        QuantReg.from_formula("y ~ bs(x, 4)", mixed_dtype_frame).fit().predict({"x": 6})


def test_local_variable_is_resolved_from_comprehension_or_lambda(mixed_dtype_frame):
    knot = 3  # noqa: F841
    formula = "y ~ pmax(x - knot, 0)"
    [models] = [
        [QuantReg.from_formula(formula, frame) for frame in frames]
        for frames in [[mixed_dtype_frame]]
    ]
    models.append(mixed_dtype_frame.pipe(lambda frame: QuantReg.from_formula(formula, frame)))
    for model in models:
        assert_allclose(model.exog[:, 1], (mixed_dtype_frame.x - 3).clip(0))


def test_term_can_read_row_index(mixed_dtype_frame):
    data = mixed_dtype_frame.set_axis(pd.date_range("2020", periods=200))[::-1]
    result = QuantReg.from_formula("y ~ x + I(x.index.month)", data).fit()
    assert_array_equal(result.model.exog[:, 2], data.index.month)
    assert_allclose(result.predict(data[90:93]), result.fittedvalues[90:93])


def test_term_cannot_modify_data(mixed_dtype_frame):
    def double_in_place(x):
        x *= 2
        return x

    original = mixed_dtype_frame.copy()
    assert_array_equal(
        QuantReg.from_formula("y ~ double_in_place(x) + x:z", mixed_dtype_frame).exog[:, 2],
        mixed_dtype_frame.x * mixed_dtype_frame.z,
    )
    pd.testing.assert_frame_equal(mixed_dtype_frame, original)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x + k^2", r"I\(x\*\*2\)"),
        ("x + I(k^2)", r"I\(x\*\*2\)"),
        ("(x + z)^2", r"\(a \+ b\)\*\*2"),
        ("x + (1 | k)", r"C\(k\)"),
        ("C(k + 1, Treatment(1))", "has no level 1. Its levels are 2, 3"),
        ("C(k + 1, Sum(0))", "has no level 0"),
        ("C(k.astype(str), Treatment(1))", "has no level 1. Its levels are '1'"),
        ("C(g, Treatment('q'))", "'q' not found"),
        ("foo(x)", "calls 'foo', which is not defined"),
        ("X", "Did you mean 'x'"),
        ("poly(k, 5)", "less than the number of distinct values"),
        ("ns(x, 3, knots=[2])", "df=3 requires 2 knots"),
        ("bs(x, knots=[9])", "knots must lie from"),
        ("log(g)", r"'log\(g\)' cannot be computed"),
        ("x[:5]", "returns 5 values for 200 rows"),
    ],
)
def test_invalid_term_raises_input_error(mixed_dtype_frame, terms, message):
    with pytest.raises(errors.InputError, match=message):
        build_design(terms, mixed_dtype_frame)


def test_equal_slopes_excludes_dummies_that_span_intercept(mixed_dtype_frame):
    path = QuantReg.from_formula("y ~ 0 + C(k) + x", mixed_dtype_frame).fit([0.3, 0.7])
    assert list(path.test_equal_slopes().by_term.index) == ["x"]


def test_statsmodels_idioms_are_supported(mixed_dtype_frame):
    path = QuantReg.from_formula("y ~ x * g", mixed_dtype_frame).fit([0.1, 0.5, 0.9])
    result = path[0.5]
    assert result.wald_test("g:x").fvalue == result.wald_test("x:g").statistic
    assert_allclose(result.t_test("x = 2").sd, result.bse["x"])
    assert_array_equal(result.predict(exog=mixed_dtype_frame), result.predict(mixed_dtype_frame))
    assert_array_equal(
        result.get_prediction(exog=mixed_dtype_frame).effect, result.predict(mixed_dtype_frame)
    )
    assert_array_equal(path[[0.9, 0.1]].params, path.params[[0.9, 0.1]])
    with pytest.raises(TypeError, match="not both"):
        result.predict(mixed_dtype_frame, exog=mixed_dtype_frame)


@pytest.mark.parametrize("terms", ["x + z", "C(g, Sum) * center(x) + a", "1"])
@pytest.mark.parametrize("duplicate", [copy.copy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copied_formula_builds_same_design(mixed_dtype_frame, terms, duplicate):
    model = QuantReg.from_formula(f"y ~ {terms}", mixed_dtype_frame)
    formula = duplicate(model.model_data.encoder)
    assert_array_equal(formula.build_design(mixed_dtype_frame[:1])[0], model.exog[:1])
    assert_array_equal(formula.perturb_design(), model.model_data.encoder.perturb_design())


def test_saved_formula_is_formula_and_encodes_unchanged(mixed_dtype_frame):
    formula = QuantReg.from_formula(
        "log(y + 9) ~ g + bs(x, 4)", mixed_dtype_frame
    ).model_data.encoder
    encoded = encode_formula(formula)
    saved = SavedFormula(encoded, {})
    assert isinstance(saved, Formula)
    assert encode_formula(saved) == encoded
    assert_array_equal(
        saved.build_design(mixed_dtype_frame)[0], formula.build_design(mixed_dtype_frame)[0]
    )


def test_user_defined_stateful_transform_cannot_be_saved(mixed_dtype_frame, tmp_path):
    class Demean(patsy.center.__patsy_stateful_transform__):
        pass

    demean = patsy.stateful_transform(Demean)  # noqa: F841
    with pytest.raises(errors.InputError, match="user-defined stateful transform"):
        QuantReg.from_formula("y ~ demean(x)", mixed_dtype_frame).fit().save(tmp_path / "fit.json")
