"""A conformance test for inference methods."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from qrci._dependence.base import Clustered, Dependence
from qrci._estimators.density import compute_normal_density
from qrci._estimators.fit import Fit
from qrci._solver import Problem, solve_path
from qrci._typing import Array
from qrci.errors import InferenceError
from qrci.inference.base import Inference, Method
from qrci.inference.registry import resolve_method
from qrci.inference.runner import get_method_name, run_inference

_TAUS = np.array([0.5, 0.3])
_ROW_COUNT = 1200
# One sample's interval lengths have a relative error of about 7%, so the mean of eight has 2.5%.
# The rest of the tolerance allows for the bias of a density estimate, which is 8% for ker.
_SAMPLE_COUNT, _MAX_LENGTH_RATIO = 8, 1.2


def check_inference(se: str | Method) -> None:
    """Check that a method conforms to the protocol, on simulated data with normal errors.

    Its intervals must be ordered, nested across levels and, on average, within a factor of 1.2 of
    the true length. They must be reproducible, equivariant to a change of units, invariant to the
    scale of the weights, and correct with weights, frequencies and (if it supports them) groups.
    The method may reject a kind of data by raising `qrci.errors.InferenceError`.

    Parameters
    ----------
    se : str or Method

    Raises
    ------
    AssertionError
        If a property fails. The message names it.

    Examples
    --------
    >>> from qrci.inference import check_inference
    >>> check_inference("nid")
    """
    method = resolve_method(se)
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(_ROW_COUNT), rng.normal(size=(_ROW_COUNT, 2))])
    errors = rng.normal(size=(_SAMPLE_COUNT, _ROW_COUNT))
    weights = np.exp(rng.uniform(-2, 2, _ROW_COUNT))
    samples = [Problem(X, X.sum(axis=1) + e) for e in errors]
    unweighted = samples[0]
    for array in (unweighted.X, unweighted.y, weights):
        array.flags.writeable = False

    def assert_property(condition: bool | np.bool_, requirement: str) -> None:
        if not condition:
            raise AssertionError(f"{get_method_name(method)}: {requirement}.")

    def run_method(problem: Problem, groups: Array | None = None) -> Inference:
        dependence = Dependence() if groups is None else Clustered(groups)
        return run_inference(method, Fit(problem, solve_path(problem, _TAUS), dependence))

    def compute_lengths(problem: Problem, groups: Array | None = None) -> Array:
        return np.diff(run_method(problem, groups).conf_int(0.05))[..., 0]

    def has_true_length(problems: list[Problem], groups: Array | None, reference: Problem) -> bool:
        error_scales = np.sqrt(_TAUS * (1 - _TAUS)) / compute_normal_density(ndtri(_TAUS))
        true_lengths = (
            2 * ndtri(0.975) * np.outer(error_scales, reference.design.coefficient_scales)
        )
        ratios = [compute_lengths(problem, groups) / true_lengths for problem in problems]
        return bool(np.abs(np.log(ratios).mean()) < np.log(_MAX_LENGTH_RATIO))

    groups = None
    try:
        result = run_method(unweighted)
    except InferenceError:
        if not getattr(method, "supports_groups", False):
            raise
        groups = np.arange(_ROW_COUNT)
        result = run_method(unweighted, groups)
    wide = result.conf_int(0.05)
    narrow = result.conf_int(0.5)
    pvalues = result.pvalues()
    assert_property(wide.shape == (2, 3, 2), "intervals must have the shape (taus, columns, 2)")
    limits = np.stack([wide[..., 0], narrow[..., 0], narrow[..., 1], wide[..., 1]])
    is_nested = (np.diff(limits, axis=0) >= 0).all()
    assert_property(is_nested, "a 95% interval must contain the 50% interval")
    assert_property(pvalues.shape == (2, 3), "p-values must have the shape (taus, columns)")
    is_significant = ((pvalues >= 0) & (pvalues < 0.05)).all()
    assert_property(is_significant, "strong effects must get small p-values")
    is_accurate = has_true_length(samples, groups, unweighted)
    assert_property(is_accurate, "intervals must be near their true length")
    lengths = np.diff(wide)[..., 0]
    is_reproducible = np.array_equal(compute_lengths(unweighted, groups), lengths)
    assert_property(is_reproducible, "the same data must give the same result")
    units = np.array([1, 1e-9, 1e9])
    rescaled = compute_lengths(Problem(X * units, unweighted.y * 1e-9), groups) * units * 1e9
    is_equivariant = np.allclose(rescaled, lengths, rtol=1e-6)
    assert_property(is_equivariant, "a change of units must only rescale intervals")
    if result.coupling is not None:
        cov = result.cov()
        # The correlation of the quantiles at 0.3 and 0.5 is sqrt(3 / 7).
        correlation = np.diagonal(cov, 3) / result.bse().prod(axis=0)
        is_correlated = abs(correlation.mean() - 0.655) < 0.25
        assert_property(is_correlated, "estimates must be correlated across taus")

    weighted = [Problem(X, X.sum(axis=1) + e / weights, weights) for e in errors]
    with_counts = [replace(sample, counts=np.full(_ROW_COUNT, 9.0)) for sample in samples]
    clustered = [Problem(X.repeat(9, axis=0), sample.y.repeat(9)) for sample in samples]
    cases = {
        "weights": (weighted, groups, weighted[0]),
        "frequencies": (with_counts, groups, with_counts[0] if groups is None else unweighted),
        "groups": (clustered, np.arange(_ROW_COUNT).repeat(9), unweighted),
    }
    for name, case in cases.items():
        try:
            is_accurate = has_true_length(*case)
        except InferenceError:
            continue
        assert_property(is_accurate, f"intervals must be near their true length with {name}")
        if name == "weights":
            rescaled = compute_lengths(replace(weighted[0], weights=weights * 1e6), groups)
            is_invariant = np.allclose(rescaled, compute_lengths(weighted[0], groups))
            assert_property(is_invariant, "intervals must be invariant to the scale of the weights")
