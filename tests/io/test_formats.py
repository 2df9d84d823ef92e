"""Files that earlier code wrote: their recorded outputs, and errors for damaged values."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from saved_models import compute_outputs, make_panel_frame

import qrci
from qrci.errors import DataRequiredError, FormatError

DATA = Path(__file__).parents[1] / "data"
EXPECTED = {
    f"{directory}/{name}": outputs
    for directory in ("format_1_kinds", "format_2", "format_2_kinds")
    for name, outputs in json.loads((DATA / directory / "expected.json").read_text()).items()
}
pytestmark = pytest.mark.filterwarnings("ignore::qrci.errors.QrciWarning")


def load_file(name):
    return qrci.load(DATA / f"{name}.json")


@pytest.mark.parametrize("name", EXPECTED)
def test_file_reproduces_recorded_outputs_before_and_after_resaving(name, tmp_path):
    loaded = load_file(name)
    loaded.save(tmp_path / "fit.json")
    for result in (loaded, qrci.load(tmp_path / "fit.json")):
        for key, values in compute_outputs(result, EXPECTED[name]).items():
            assert_allclose(values, np.array(EXPECTED[name][key], float), 1e-9, 1e-14, err_msg=key)


@pytest.mark.parametrize("name", EXPECTED)
def test_loaded_result_has_a_summary_and_a_plot(name):
    loaded = load_file(name)
    assert "Observations" in loaded.summary().as_text()
    if name in ("format_1_kinds/lasso", "format_1_kinds/lasso_several_taus"):
        with pytest.raises(DataRequiredError, match="path requires"):
            loaded.plot()
    else:
        loaded.plot()
    plt.close("all")


@pytest.mark.parametrize(
    ("name", "compute"),
    [
        ("single", lambda result: result.wald_test("x")),
        ("single", lambda result: result.t_test("x + Intercept = 0").pvalue),
        ("lag", lambda result: result.t_test("x = lag")),
        ("several_taus", lambda result: result.test_equal_slopes("x")),
        ("several_taus", lambda result: result.contrast(0.75, 0.25).pvalue),
        ("several_taus", lambda result: result.conf_int(simultaneous=True)),
        ("matrix", lambda result: result.wald_test(["x", "z"])),
    ],
)
def test_format_1_refuses_inference_that_needs_the_design(name, compute):
    with pytest.raises(DataRequiredError, match="format 1"):
        compute(load_file(f"format_1_kinds/{name}")).summary_frame()


@pytest.mark.parametrize(
    ("name", "compute"),
    [
        *(
            ("single", lambda result, name=name: getattr(result, name))
            for name in ("model", "raw", "resid", "fittedvalues", "rank_scores")
        ),
        ("single", lambda result: result.predict()),
        ("single", lambda result: result.get_prediction()),
        ("single", lambda result: result.conf_int(se="nid")),
        ("single", lambda result: result.conf_int(n_boot=50)),
        ("single", lambda result: result.rank_test("x")),
        ("single", lambda result: result.lr_test("x")),
        ("single", lambda result: result.compare()),
        ("single", lambda result: result.plot_fit("x")),
        ("single", lambda result: result.prediction_interval(make_panel_frame(), 0.3)),
        ("sandwich", lambda result: result.crossing()),
        ("sandwich", lambda result: result.centile()),
        ("lasso", lambda result: result.refit()),
        ("lasso", lambda result: result[0.3].refit()),
        ("groups", lambda result: result.summary_frame(alpha=0.2)),
        ("groups", lambda result: result["a"].conf_int()),
    ],
)
def test_operation_on_rows_raises_data_required_error(name, compute):
    with pytest.raises(DataRequiredError):
        compute(load_file(f"format_2/{name}"))


@pytest.mark.parametrize("value", ["text", [[-1.0]], -1, {}])
@pytest.mark.parametrize(
    "key",
    [
        *("roots", "joint_root", "is_diagonal", "draw_count", "gaps", "design", "corrected"),
        *(f"gaps.0.{key}" for key in ("k", "directions", "share")),
        *(f"design.{key}" for key in ("nobs", "df", "cluster_count", "factor_width", "support")),
        *(f"design.{key}" for key in ("has_common_df", "whitening", "satterthwaite")),
        *(f"design.satterthwaite.{key}" for key in ("tau_contrasts", "coefficient_df", "forms")),
        *(f"design.satterthwaite.{key}" for key in ("min_df", "working_cov", "leverage_form")),
        *(f"design.satterthwaite.{key}" for key in ("level_steps", "level_caps")),
    ],
)
def test_load_rejects_a_damaged_inference_value(key, value, tmp_path):
    record = json.loads((DATA / "format_2" / "constrained.json").read_text())
    *parents, last = (int(part) if part.isdigit() else part for part in key.split("."))
    reduce(getitem, parents, record["errors"])[last] = value
    (path := tmp_path / "fit.json").write_text(json.dumps(record))
    with pytest.raises(FormatError, match="is damaged"):
        qrci.load(path)
