"""The bases, penalties and shapes of smooths, against scipy's splines and numerical integration."""

import itertools
import tracemalloc

import numpy as np
import pytest
from additive_formulas import make_frame, read_additive, read_smooth
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.interpolate import CubicSpline, RectBivariateSpline
from scipy.optimize import linprog

from qrci._data.smooth_terms import get_smooth_terms
from qrci._formula.formula import evaluate_term


def draw_coef(term):
    return np.random.default_rng(1).normal(size=term.columns.stop - term.columns.start)


def compute_knots(x, count):
    return np.quantile(np.unique(x), np.linspace(0, 1, count))


def integrate_curvature(spline, knots):
    """The integrated squared second derivative, with the knots' range rescaled to [0, 1]."""
    pairs = itertools.pairwise(knots)
    return sum(quad(lambda x: spline(x, 2) ** 2, a, b)[0] for a, b in pairs) * np.ptp(knots) ** 3


def test_curve_is_a_cubic_spline_with_linear_continuation_and_integrated_penalty():
    frame = make_frame().round(1)
    data, term = read_smooth("s(x, k=9)", frame)
    b, knots = draw_coef(term), compute_knots(frame.x, 7)

    def evaluate(x):
        return evaluate_term(data.encoder, term, x) @ b

    lower, upper = knots[[0, -1]]
    left, right = evaluate([lower - 1, lower]), evaluate([upper, upper + 1])
    slopes = np.diff(left)[0], np.diff(right)[0]
    spline = CubicSpline(knots, evaluate(knots), bc_type=[(1, slope) for slope in slopes])
    assert_allclose(data.X[:, term.columns] @ b, spline(frame.x), atol=1e-11)
    assert_allclose(evaluate([upper + 50]), right[0] + 50 * slopes[1])
    assert_allclose(b @ term.penalties[0] @ b, integrate_curvature(spline, knots), rtol=1e-9)
    assert_allclose(data.X[:, term.columns].mean(axis=0), 0, atol=1e-15)
    assert (term.name, term.variables, term.columns) == ("s(x)", ("x",), slice(1, 9))
    assert term.ranges == ((lower, upper),)


def test_cyclic_curve_is_a_periodic_spline_and_wraps():
    frame = make_frame()
    frame["x"] = 1 + 2 * (frame.hour % 12) + 24 * (frame.subject - 7)
    data, term = read_smooth("s(x, k=7, cyclic=(0, 24))", frame)
    b, knots = draw_coef(term), np.linspace(1, 25, 8)
    values = evaluate_term(data.encoder, term, knots) @ b
    spline = CubicSpline(knots, values, bc_type="periodic")
    grid = np.linspace(-50, 50, 333)
    assert_allclose(data.design_spec.read_rows({"x": grid}).X[:, 1:] @ b, spline(grid), atol=1e-12)
    assert_allclose(b @ term.penalties[0] @ b, integrate_curvature(spline, knots), rtol=1e-9)
    assert term.ranges == ((0, 24),)


def test_surface_penalties_integrate_each_second_derivative():
    frame = make_frame()
    data, term = read_smooth("s(x, z, k=(5, 6))", frame)
    b, x_knots, z_knots = draw_coef(term), compute_knots(frame.x, 3), compute_knots(frame.z, 4)
    nodes, weights = np.polynomial.legendre.leggauss(5)
    integrals = np.zeros(2)
    # In each cell of the knots, the surface is the bicubic through any 4 by 4 points.
    for x_bounds in itertools.pairwise(x_knots):
        for z_bounds in itertools.pairwise(z_knots):
            x, z = np.linspace(*x_bounds, 4), np.linspace(*z_bounds, 4)
            values = evaluate_term(data.encoder, term, [(u, v) for u in x for v in z]) @ b
            u, v = (x - x[0]) / np.ptp(x_knots), (z - z[0]) / np.ptp(z_knots)
            patch = RectBivariateSpline(u, v, values.reshape(4, 4))
            for j, orders in enumerate([(2, 0), (0, 2)]):
                curvature = patch(u[-1] * (nodes + 1) / 2, v[-1] * (nodes + 1) / 2, *orders)
                integrals[j] += weights @ curvature**2 @ weights * u[-1] * v[-1] / 4
    assert_allclose([b @ penalty @ b for penalty in term.penalties], integrals, rtol=1e-8)
    assert_array_equal(evaluate_term(data.encoder, term, frame[["x", "z"]]), data.X[:, 1:])


@pytest.mark.parametrize("cyclic", [None, (0, 24)])
def test_total_variation_has_a_knot_at_each_value_and_the_units_of_x(cyclic):
    frame = make_frame()
    frame["x"] = frame.hour**2 / 24
    data, term = read_smooth(f"s(x, penalty='total_variation', cyclic={cyclic})", frame)
    b, knots = draw_coef(term), np.unique(frame.x)
    assert (len(b), term.penalties) == (len(knots) - 1, ())
    knots = np.append(knots, 24) if cyclic else knots
    values, grid = evaluate_term(data.encoder, term, knots) @ b, np.linspace(0, knots[-1], 99)
    actual = evaluate_term(data.encoder, term, grid) @ b
    assert_allclose(actual, np.interp(grid, knots, values), atol=1e-12)
    slopes = np.diff(values) / np.diff(knots)
    jumps = np.diff(np.append(slopes, slopes[0]) if cyclic else slopes)
    assert_allclose(np.abs(term.difference_rows @ b).sum(), np.abs(jumps).sum())


@pytest.mark.parametrize("penalty", ["quadratic", "total_variation"])
@pytest.mark.parametrize(
    ("shape", "signs"),
    [
        ("increasing", (1, 0)),
        ("decreasing", (-1, 0)),
        ("convex", (0, 1)),
        ("concave", (0, -1)),
        (("increasing", "convex"), (1, 1)),
        (("increasing", "concave"), (1, -1)),
        (("convex", "decreasing"), (-1, 1)),
        (("decreasing", "concave"), (-1, -1)),
    ],
)
def test_shape_rows_imply_the_shape_inside_and_outside_the_data(shape, signs, penalty):
    data, term = read_smooth(f"s(z, k=7, shape={shape!r}, penalty={penalty!r})")
    rows, R = evaluate_term(data.encoder, term, np.linspace(-4, 5, 19)), term.shape_rows
    for order, sign in enumerate(signs, 1):
        differences = (sign or 1) * np.diff(rows, order, axis=0)
        if sign:
            minima = [linprog(c, -R, np.zeros(len(R)), bounds=(-1, 1)).fun for c in differences]
            assert min(minima) > -1e-9
    # The constraints have an interior, so they do not force a constant.
    assert linprog(np.zeros(6), -R, -np.ones(len(R)), bounds=(None, None)).success


@pytest.mark.parametrize(
    ("terms", "dimension"),
    [
        ("s(z)", 1),
        ("s(z, by=w)", 2),
        ("s(z, cyclic=(-2, 3))", 0),
        ("s(z, by=w, cyclic=(-2, 3))", 1),
        ("s(z, w)", 3),
        ("s(z, k=9, penalty='total_variation')", 1),
    ],
)
def test_null_space_is_that_of_the_penalty(terms, dimension):
    term = read_smooth(terms)[1]
    matrix = sum(term.penalties) if term.penalties else term.difference_rows
    assert np.linalg.matrix_rank(matrix) == matrix.shape[1] - dimension
    assert term.null_space.shape[1] == dimension
    assert not dimension or np.linalg.matrix_rank(term.null_space) == dimension
    assert_allclose(matrix @ term.null_space, 0, atol=1e-12 * np.abs(matrix).max())


@pytest.mark.parametrize("terms", ["s(hour, shape='convex')", "s(hour, z)"])
@pytest.mark.parametrize(
    ("scale", "origin"), [(3600.0, 1.7e9), (2.0**-60, 0), (36 * 10**11, 17 * 10**17)]
)
def test_basis_and_penalty_do_not_depend_on_units_or_origin(terms, scale, origin):
    frame = make_frame()
    data, term = read_smooth(terms, frame)
    shifted_data, shifted = read_smooth(terms, frame.assign(hour=frame.hour * scale + origin))
    assert_allclose(shifted_data.X, data.X, atol=1e-12)
    assert_allclose(shifted.penalties, term.penalties, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("terms", "width"),
    [
        ("s(x)", 19),
        ("s(subject)", 14),
        ("s(subject % 4)", 3),
        ("s(subject % 4, cyclic=(0, 4))", 3),
        ("s(x, z)", 35),
        ("s(x, subject % 5)", 29),
        ("s(x, penalty='total_variation')", 199),
        ("s(subject % 3, penalty='total_variation')", 2),
        # 0.1 * hour and hour / 10 differ by rounding.
        ("s(ifelse(w > 0, 0.1 * hour, hour / 10), penalty='total_variation')", 23),
    ],
)
def test_default_size_follows_the_distinct_values(terms, width):
    assert read_additive(terms, make_frame(300)).X.shape[1] == 1 + width


@pytest.mark.parametrize("by", ["g", "C(g)", "g == 'm'"])
def test_factor_by_centres_each_level_and_adds_the_main_effect(by):
    frame = make_frame()
    data, pooled = read_additive(f"s(x, by={by})", frame), read_additive("s(x)", frame).X[:, 1:]
    assert_array_equal(data.X[:, 1], frame.g == "m")
    for level, term in zip("fm", get_smooth_terms(data.encoder), strict=True):
        rows = (frame.g == level).to_numpy()
        expected = pooled[rows] - pooled[rows].mean(axis=0)
        assert_allclose(data.X[rows, term.columns], expected, atol=1e-14)
        assert_allclose(evaluate_term(data.encoder, term, frame.x[rows]), expected, atol=1e-14)
        assert not data.X[~rows, term.columns].any()
        assert term.ranges == ((frame.x[rows].min(), frame.x[rows].max()),)


def test_outlier_does_not_merge_dense_values():
    frame = make_frame(2000)
    frame.loc[0, "z"] = 1e11
    assert read_additive("s(z)", frame).X.shape[1] == 20


def test_numeric_by_multiplies_an_uncentred_basis():
    frame = make_frame()
    data, term = read_smooth("s(x, by=w)", frame)
    rows = evaluate_term(data.encoder, term, frame.x)
    assert_allclose(rows.sum(axis=1), 1)
    assert_array_equal(data.X[:, 1:], rows * frame.w.to_numpy()[:, None])


def test_frequency_weights_equal_repeated_rows():
    frame = make_frame().assign(count=lambda frame: 1 + frame.subject % 3)
    weighted = read_additive("s(x, by=g)", frame, freq_weights="count")
    repeated = read_additive("s(x, by=g)", frame.loc[frame.index.repeat(frame["count"])])
    assert_allclose(weighted.X.repeat(frame["count"], axis=0), repeated.X, atol=1e-14)


def test_peak_memory_is_below_twice_the_design():
    frame, terms = make_frame(40_000), "s(x) + s(z) + s(log(x) * w) + g + (1 | subject)"
    read_additive(terms)
    tracemalloc.start()
    try:
        data = read_additive(terms, frame).require_full_rank()
        _ = data.design_spec, data.loss_weights, data.constant_coef
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.6 * data.X.nbytes
    assert_allclose(data.X[:, 2:].mean(axis=0), 0, atol=1e-13)
    assert_array_equal(data.design_spec.read_rows(frame[-5:]).X, data.X[-5:])
