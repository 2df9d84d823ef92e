"""The arguments of `SurveyDesign` and of ``subpopulation``: their forms, errors and memory."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from survey_samples import HALF_SAMPLES, REPLICATE_NAMES, STRATIFIED, make_survey_frame

from qrci import QuantReg, SurveyDesign
from qrci.errors import InputError, QrciWarning

FRAME = make_survey_frame()
REPLICATES = {"weights": "w", "replicate_weights": REPLICATE_NAMES}


def create_model(design, frame=FRAME, **arguments):
    return QuantReg.from_formula("y ~ x", frame, survey=design, **arguments)


def replace_cell(name, value):
    frame = FRAME.astype({name: float})
    frame.loc[3, name] = value
    return frame


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "at least one of weights"),
        ({"weights": "w", "method": "brr"}, "'method' without replicate_weights"),
        (REPLICATES, "require method="),
        (REPLICATES | {"method": "brr", "weights": None}, "Pass weights="),
        (REPLICATES | {"method": "brr", "psu": "psu"}, "omit 'psu'"),
        (REPLICATES | {"method": "JK2"}, "Write method='jackknife', scale=1"),
        (REPLICATES | {"method": "BRR"}, "Did you mean 'brr'"),
        (REPLICATES | {"method": "fay"}, "such as fay_rho=0.5"),
        (REPLICATES | {"method": "fay", "fay_rho": 1}, "below 1"),
        (REPLICATES | {"method": "fay", "fay_rho": 0.5, "scale": 1}, "Pass only one"),
        (REPLICATES | {"method": "sdr", "fay_rho": 0.5}, "requires method='fay'"),
        (REPLICATES | {"method": "brr", "replicate_weights": "w[0-9]+"}, "filter.regex"),
        (REPLICATES | {"method": "brr", "replicate_weights": ["w", "w1"]}, "full sample's weights"),
        (REPLICATES | {"method": "brr", "replicate_weights": ["w1", "w1"]}, "twice"),
        (REPLICATES | {"method": "brr", "replicate_weights": ["w1"]}, "at least 2 columns"),
        (REPLICATES | {"method": "brr", "replicate_weights": np.ones((5, 2))}, "number of rows"),
        (REPLICATES | {"method": "brr", "scale": [1, 2]}, "each of the 16 replicates"),
        ({"weights": "w", "df": 0}, "df must be an integer"),
        ({"strata": "stratun"}, "Did you mean 'stratum'"),
        ({"strata": "stratum", "psu": "stratum"}, "only 1 PSU.*subpopulation=.*fpc 1.*merge"),
        ({"strata": "stratum", "fpc": "w"}, "constant within a stratum"),
        ({"strata": "stratum", "fpc": 30}, "fpc is 30 in the stratum 0, which has 40"),
        ({"strata": "stratum", "fpc": -1}, "missing or negative"),
        ({"strata": "stratum", "fpc": 1}, "sampled in full"),
    ],
)
def test_invalid_design_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        create_model(SurveyDesign(**arguments))


@pytest.mark.parametrize(
    ("design", "frame", "message"),
    [
        (HALF_SAMPLES, replace_cell("w5", -2), r"'w5' is -2 in the row at position 3.*clip\(0\)"),
        (HALF_SAMPLES, replace_cell("w5", np.nan), r"'w5' is missing.*fillna\(0\)"),
        (STRATIFIED, replace_cell("psu", np.nan), "psu is missing in 1 rows"),
        (HALF_SAMPLES, FRAME.assign(w=FRAME.w / 100), "100 times weights"),
        (HALF_SAMPLES, FRAME.assign(**dict.fromkeys(REPLICATE_NAMES, FRAME.w)), "equal weights"),
    ],
)
def test_invalid_values_are_refused(design, frame, message):
    with pytest.raises(InputError, match=message):
        create_model(design, frame)


@pytest.mark.parametrize("weight_scale", [1, 0.01])
def test_multipliers_are_refused_whatever_the_scale_of_the_weights(weight_scale):
    multipliers = FRAME[REPLICATE_NAMES].div(FRAME.w, axis=0)
    design = replace(HALF_SAMPLES, weights=weight_scale * FRAME.w, replicate_weights=multipliers)
    with pytest.raises(InputError, match=r"must be full weights.*\.mul"):
        create_model(design)


def test_method_that_the_replicates_contradict_warns():
    with pytest.warns(QrciWarning, match="standard errors may be 2 times"):
        create_model(replace(HALF_SAMPLES, method="fay", fay_rho=0.5))


@pytest.mark.parametrize("role", ["weights", "freq_weights", "groups", "time"])
def test_arguments_that_the_design_replaces_are_refused(role):
    with pytest.raises(InputError, match=f"survey cannot be used with {role}"):
        create_model(STRATIFIED, **{role: "stratum"})


def test_names_require_a_formula():
    with pytest.raises(InputError, match="Without a formula, weights takes values"):
        QuantReg(FRAME.y, FRAME[["x"]], survey=STRATIFIED)
    with pytest.raises(TypeError, match="must be a SurveyDesign"):
        create_model("w")


@pytest.mark.parametrize("design", [STRATIFIED, HALF_SAMPLES], ids=["strata", "brr"])
def test_containers_and_dtypes_give_the_same_result(design):
    frame = FRAME.round(dict.fromkeys(["w", *REPLICATE_NAMES], 0)).assign(mask=FRAME.z < 1)
    expected = create_model(design, frame, subpopulation="mask").fit().bse
    variants = [
        frame.convert_dtypes(),
        frame.astype(dict.fromkeys(REPLICATE_NAMES, "float32") | {"psu": "category", "mask": int}),
        pl.from_pandas(frame),
    ]
    for variant in variants:
        assert_allclose(create_model(design, variant, subpopulation="mask").fit().bse, expected)
    columns = {
        x: frame[name].to_numpy() for x, name in vars(design).items() if x != "method" and name
    }
    X = np.column_stack([np.ones(len(frame)), frame.x])
    model = QuantReg(frame.y, X, survey=replace(design, **columns), subpopulation=frame["mask"])
    assert_allclose(model.fit().bse, expected)


def test_subpopulation_without_survey_selects_the_rows():
    mask = (FRAME.z < 0).astype("boolean").mask(FRAME.index < 5)
    result = create_model(None, subpopulation=mask).fit()
    assert_array_equal(result.params, create_model(None, FRAME[mask.fillna(False)]).fit().params)
    assert f"5 missing, {(~mask).sum()} outside the subpopulation" in str(result.summary(se="nid"))


@pytest.mark.parametrize(("values", "message"), [("g", "must be boolean"), (FRAME.w < 0, "no row")])
def test_invalid_subpopulation_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        create_model(STRATIFIED, subpopulation=values)


def test_editing_the_frame_does_not_change_the_result():
    frame = FRAME.copy()
    models = [create_model(design, frame) for design in (STRATIFIED, HALF_SAMPLES)]
    frame.loc[:100, ["w", "psu", *REPLICATE_NAMES]] = 1
    for model, design in zip(models, (STRATIFIED, HALF_SAMPLES), strict=True):
        assert_array_equal(model.fit().bse, create_model(design).fit().bse)


@pytest.mark.parametrize("se", ["boot", "nid"])
def test_editing_an_array_of_replicates_is_detected(se):
    replicates = FRAME[REPLICATE_NAMES].to_numpy(copy=True)
    result = create_model(replace(HALF_SAMPLES, replicate_weights=replicates)).fit()
    replicates[7, 2] += 0.001
    with pytest.raises(InputError, match="was modified"):
        result.conf_int(se=se)


@pytest.mark.parametrize("dtype", [None, "float64", "float32"])
def test_replicate_weights_are_not_copied(dtype):
    rng, n, names = np.random.default_rng(0), 12_000, [f"w{r}" for r in range(400)]
    replicates = rng.choice([0.0, 2.0], (200, len(names)))[np.arange(n) % 200]
    frame = pd.DataFrame(replicates, columns=names, dtype=dtype) if dtype else pd.DataFrame()
    frame = pd.concat([frame, pd.DataFrame(rng.normal(size=(n, 2)), columns=["x", "y"])], axis=1)
    design = SurveyDesign(
        weights=np.ones(n), replicate_weights=names if dtype else replicates, method="bootstrap"
    )
    create_model(HALF_SAMPLES).fit().conf_int()
    tracemalloc.start()
    create_model(design, frame, subpopulation=frame.x > -1).fit().conf_int(n_jobs=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.4 * 4 * replicates.size
