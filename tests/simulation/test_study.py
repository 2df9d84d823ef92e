import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import make_linear_data
from pandas.testing import assert_frame_equal

from qrci import QuantReg, errors, inference, simulation
from qrci.simulation.fitted import FittedProcess, ResampledRows


@pytest.mark.parametrize("name", simulation.DESIGNS)
def test_design_truth_matches_a_large_sample_fit(name):
    """Pool many samples, since some designs keep their number of clusters as n grows."""
    rng = np.random.default_rng(0)
    samples = [simulation.DESIGNS[name](rng, 200, 0.8) for _ in range(2000)]
    y, X, weights = (
        None if parts[0] is None else np.concatenate(parts)
        for parts in zip(*((s.y, s.X, s.weights) for s in samples), strict=True)
    )
    assert_allclose(QuantReg(y, X, weights=weights).fit(0.8).params, samples[0].truth, atol=0.04)


def test_fitted_process_preserves_the_coefficients_and_heteroscedasticity(engel_model):
    result = engel_model.fit(0.3)
    y, X, truth, *_ = FittedProcess(result, [0.3])(np.random.default_rng(0), 400_000, 0.3)
    assert_allclose(truth, result.params)
    assert_allclose(QuantReg(y, X).fit(0.3).params, truth, rtol=0.01)
    coverage = simulation.coverage(result, ["iid", "rnid"], reps=200).table["coverage"]
    assert coverage[235, 0.3, "iid", "income"] < 0.8 < 0.9 < coverage[235, 0.3, "rnid", "income"]


def test_coverage_table_matches_an_explicit_loop():
    samples = []

    def draw_design(rng, n, tau):
        y, X = make_linear_data(n, 2, rng)
        X[:, 1] = rng.random(n) < 0.13
        samples.append((y, X))
        return y, X, [1, 0]

    row = simulation.coverage(draw_design, ["riid"], 40, reps=150, n_jobs=1).table.iloc[1]
    usable = [(y, X) for y, X in samples[1:] if X[:, 1].sum() > 1]
    tables = [QuantReg(y, X).fit().compare(["riid"]) for y, X in usable]
    bounds = np.array([table.iloc[1, 3:5] for table in tables], float)
    lengths, covered = np.diff(bounds[np.isfinite(bounds).all(axis=1)]), bounds.prod(axis=1) <= 0
    assert row.failures == 150 - len(usable) > 0
    assert row.unbounded == len(bounds) - len(lengths) > 0
    mcse = covered.std() / np.sqrt(len(bounds))
    expected = [covered.mean(), mcse, lengths.mean(), lengths.std(ddof=1)]
    assert_allclose(row[["coverage", "coverage_mcse", "length", "length_sd"]], expected)


def test_study_is_independent_of_n_jobs_and_labels_methods_by_options():
    methods = [inference.XY(n_boot=20), inference.XY(n_boot=30)]
    serial, parallel = (
        simulation.coverage("normal", methods, [30, 40], reps=60, n_jobs=j) for j in (1, 2)
    )
    assert_frame_equal(serial.table, parallel.table)
    assert list(serial.table.index.unique("method")) == ["xy(n_boot=20)", "xy(n_boot=30)"]
    assert len(serial.plot("length").axes[0].lines) == 2


def test_clustered_model_requires_resample():
    with pytest.raises(errors.InputError, match=r"groups.*resample=True"):
        simulation.coverage(QuantReg(*make_linear_data(100, 2), groups=np.arange(100) % 25).fit())


def test_resampling_exposes_misspecification_unlike_the_fitted_process():
    y, X, *_ = simulation.DESIGNS["convex"](np.random.default_rng(0), 3000, 0.9)
    result = QuantReg(y, X).fit(0.9)
    methods = [inference.PWY(n_boot=99), inference.Boot(n_boot=99)]
    process_coverage, resampled_coverage = (
        simulation.coverage(result, methods, 400, resample=resample, reps=200).table["coverage"]
        for resample in (False, True)
    )
    assert resampled_coverage[400, 0.9, "pwy", "x1"] < 0.82
    assert (
        min(process_coverage[400, 0.9, "pwy", "x1"], resampled_coverage[400, 0.9, "boot", "x1"])
        > 0.9
    )
    with pytest.raises(errors.InputError, match="needs one"):
        simulation.coverage("normal", resample=True)


def test_resampling_preserves_clusters_and_row_weights():
    (y, X), groups = make_linear_data(120, 2), np.arange(120) % 30
    result = QuantReg(y, X, weights=np.exp(y / 9), groups=groups).fit()
    sample = ResampledRows(result, [0.5])(np.random.default_rng(0), 240, 0.5)
    assert_allclose(sample.weights, np.exp(sample.y / 9))
    drawn_clusters = {frozenset(sample.y[sample.groups == g]) for g in range(60)}
    assert drawn_clusters < {frozenset(y[groups == g]) for g in range(30)}
    assert simulation.coverage(result, ["nid"], resample=True, reps=5).table.failures.sum() == 0
