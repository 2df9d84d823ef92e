import json
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import saved_models
import scipy.sparse
from numpy import arctan  # noqa: F401
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from saved_models import make_frame, squash

import qrci
from qrci import QuantReg, errors

FORMAT_1 = Path(__file__).parents[1] / "data" / "format_1"
OTHER_USER_ID = 65534
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX users and files")
pytestmark = pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.json"


def load_result(path):
    return qrci.load(path, {"squash": squash} if "squash" in path.read_text() else None)


def test_every_result_type_round_trips(path):
    new = make_frame(100)[::-1].assign(z=lambda d: d.z.where(d.i != 5))
    for name, fit in saved_models.fit_format_1_models().items():
        fit.save(path)
        saved = pickle.loads(pickle.dumps(load_result(path)))
        assert saved.params.equals(fit.params)
        assert saved.predict(new).equals(fit.predict(new)), name
        assert_frame_equal(saved.score(new), fit.score(new))
        if name == "groups":
            assert_frame_equal(saved.summary_frame(), fit.summary_frame())
            assert_frame_equal(saved.bse, fit.bse)
            assert saved.reasons.equals(fit.reasons)
            continue
        assert_frame_equal(saved.conf_int(0.1), fit.conf_int(0.1))
        assert "Observations" in saved.summary(stars=True).as_text()
        if name != "lasso":
            assert_frame_equal(saved.cov_params(), fit.cov_params())


@pytest.mark.parametrize("name", ["plain", "path", "panel", "lasso", "groups"])
def test_format_1_files_reproduce_recorded_outputs(name):
    saved = load_result(FORMAT_1 / f"{name}.json")
    expected = json.loads((FORMAT_1 / "expected.json").read_text())[name]
    assert_allclose(saved.predict(make_frame(12)), expected["predictions"], 1e-10)
    assert_allclose(saved.summary_frame()["upper"], np.array(expected["upper"], float), 1e-10)


def test_predictions_match_in_a_subprocess(mixed_dtype_frame, path):
    fit = QuantReg.from_formula(
        "y ~ cr(x, 4, constraints='center') + g * z", mixed_dtype_frame
    ).fit([0.2, 0.9])
    fit.save(path)
    new = {"x": [2, 3.5], "g": ["c", "a"], "z": [0, 1]}
    code = f"import qrci, sys; print(qrci.load(sys.argv[1]).predict({new}).to_numpy().tolist())"
    run = subprocess.run([sys.executable, "-c", code, path], capture_output=True, check=True)
    assert_array_equal(json.loads(run.stdout), fit.predict(new))


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "0 + g",
        "a + b:x + I(a + b) + I(a & b)",
        "arctan(x) + np.where(z > 0, np.sqrt(x), np.pi) + abs(z)",
        "C(k, Treatment(3)) + C(g, levels=['c', 'a', 'b']):z",
        "Q('my x') + Sepal.Width + \u00b5",
        "standardize(x, ddof=1) + center(poly(z, 2, raw=True))",
        "te(cr(x, 3), cr(z, 3), constraints='center')",
        "bins + C(month) + I(k // 2)",
        "I(k**20 / 1e14) + I(2**k) + I(k > 1 << 1) + C(g + '%s' % 1, [[0] * 2, [1, 0], [0, 1]])",
        "x | g:k",
    ],
)
def test_formula_round_trips(mixed_dtype_frame, path, terms):
    mixed_dtype_frame = mixed_dtype_frame.assign(
        **{
            "my x": mixed_dtype_frame.x,
            "Sepal.Width": mixed_dtype_frame.z,
            "\u00b5": mixed_dtype_frame.x**2,
        },
        bins=pd.cut(mixed_dtype_frame.x, 3),
    )
    mixed_dtype_frame["month"] = pd.PeriodIndex.from_ordinals(mixed_dtype_frame.index % 2, freq="M")
    fit = QuantReg.from_formula(f"y ~ {terms}", mixed_dtype_frame).fit()
    fit.save(path)
    for new in (mixed_dtype_frame[7:8], mixed_dtype_frame):
        assert_array_equal(qrci.load(path).predict(new), fit.predict(new))


def test_refit_and_sparse_matrix_round_trip(path):
    X = scipy.sparse.csr_array((np.random.default_rng(0).random((300, 150)) - 0.92).clip(0) / 0.08)
    lasso = QuantReg(X[:, :3] @ np.ones(3) + np.sin(np.arange(300)) / 9, X).fit_regularized(
        [0.5, 0.6], 0.03
    )
    for fit, options in ((lasso, {"rearrange": True}), (lasso[0.5].refit(), {})):
        fit.save(path)
        assert_allclose(qrci.load(path).predict(X, **options), fit.predict(X, **options), 1e-14)
        with pytest.raises(errors.InferenceError, match="contains no standard errors"):
            qrci.load(path).conf_int()


def test_file_is_small_and_contains_no_rows(path):
    data = make_frame(20_000)
    fit = QuantReg.from_formula("y ~ log(x) + center(z) + g", data).fit(se="nid")
    fit.summary()
    fit.save(path)
    numbers = []
    json.loads(path.read_text(), parse_float=lambda text: numbers.append(float(text)))
    assert path.stat().st_size < 3000
    assert not np.isin(numbers, data[["x", "y", "z"]]).any()


def test_file_omits_the_values_of_a_single_row_group(mixed_dtype_frame, path):
    mixed_dtype_frame.loc[0, ["g", "x", "y"]] = "alone", 47.125, 777.25
    QuantReg.from_formula("y ~ x", mixed_dtype_frame, by="g").fit().save(path)
    assert "47.12" not in path.read_text()
    assert "777.2" not in path.read_text()


def test_user_functions_are_passed_by_name(mixed_dtype_frame, path):
    QuantReg.from_formula("y ~ squash(x)", mixed_dtype_frame).fit().save(path)
    with pytest.raises(errors.InputError, match=r"functions=\{'squash': squash\}"):
        qrci.load(path)
    with pytest.raises(errors.InputError, match="no user-defined function named 'other'"):
        qrci.load(path, {"squash": squash, "other": squash})


@pytest.mark.parametrize(
    "term", ["x.clip(2)", "np.cumsum(x)", "I(x - min(x))", "pd.cut(x, [0, 2, 9])"]
)
def test_save_rejects_an_unloadable_formula(mixed_dtype_frame, path, term):
    with pytest.raises(errors.InputError, match=r"may hold only|cannot predict"):
        QuantReg.from_formula(f"y ~ {term}", mixed_dtype_frame).fit().save(path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        ("__import__('os').mkdir('ran')", {}),
        ("open('ran', 'w')", {}),
        ("np.save('ran', x)", {}),
        ("x.to_csv('ran')", {}),
        ("[open('ran', 'w') for _ in x]", {}),
        ("C(x, breakpoint)", {}),
        ("C(x, Q('breakpoint'))", {}),
        ("C(x, x.plot)", {"constants": {"x.plot": 1}}),
        ("save('ran', x)", {"functions": {"save": "save"}}),
        ("np.log.outer(x, x)", {}),
        ("(lambda open: 0).a + open('ran', 'w')", {"functions": {"open": "log"}}),
    ],
)
def test_loading_runs_no_code_from_the_file(mixed_dtype_frame, path, monkeypatch, code, changes):
    monkeypatch.chdir(path.parent)
    QuantReg.from_formula("y ~ log(x)", mixed_dtype_frame).fit().save(path)
    content = json.loads(path.read_text().replace("log(x)", code))
    content["encoder"] |= changes
    content["encoder"]["variables"].append({"name": "(lambda open: 0).a", "type": "float64"})
    path.write_text(json.dumps(content))
    with pytest.raises(errors.FormatError, match=r"may hold only|not one of numpy"):
        qrci.load(path).predict(mixed_dtype_frame)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "x,y\n1,2\n", "not a saved qrci model"),
        (lambda text: '{"model": 1}', "not a saved qrci model"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "format 3, from a newer qrci"),
        (
            lambda text: text.replace('"coef": [[', '"coef": [[1, '),
            "damaged: an array has the shape",
        ),
        (lambda text: text.replace('"taus"', '"tau"'), "damaged: it lacks 'taus'"),
    ],
)
def test_load_rejects_an_invalid_file(engel_model, path, change, message):
    engel_model.fit().save(path)
    path.write_text(change(path.read_text()))
    with pytest.raises(errors.FormatError, match=message):
        qrci.load(path)


def test_failed_write_preserves_the_existing_file(engel_model, path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    engel_model.fit(0.2).save(path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        engel_model.fit(0.8).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.fixture
def shared_directory():
    """A directory that every user can reach and write to, unlike tmp_path."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


@contextmanager
def drop_root_privileges():
    """Root may write to any file, so it runs the block as an unprivileged user."""
    user_id = os.geteuid()
    os.seteuid(user_id or OTHER_USER_ID)
    try:
        yield
    finally:
        os.seteuid(user_id)


@posix_only
def test_save_refuses_a_read_only_file(engel_model, shared_directory):
    path, result = shared_directory / "fit.json", engel_model.fit(0.8)
    engel_model.fit(0.2).save(path)
    path.chmod(0o444)
    with drop_root_privileges(), pytest.raises(PermissionError, match=r"fit\.json"):
        result.save(path)
    assert qrci.load(path).taus == [0.2]
    assert list(shared_directory.iterdir()) == [path]


@posix_only
@pytest.mark.parametrize("create", ["mkfifo", "mkdir"])
def test_save_refuses_a_path_that_is_not_a_regular_file(engel_model, path, create):
    getattr(os, create)(path)
    with pytest.raises(OSError, match="not a regular file"):
        engel_model.fit().save(path)
    assert path.is_fifo() or path.is_dir()


@posix_only
def test_save_keeps_the_owner_and_mode_of_another_users_file(engel_model, path):
    if os.geteuid():
        pytest.skip("only root can create another user's file")
    engel_model.fit(0.2).save(path)
    os.chown(path, OTHER_USER_ID, OTHER_USER_ID)
    path.chmod(0o640)
    engel_model.fit(0.8).save(path)
    status = path.stat()
    assert (status.st_uid, status.st_gid) == (OTHER_USER_ID, OTHER_USER_ID)
    assert (status.st_mode & 0o777, qrci.load(path).taus) == (0o640, [0.8])


@posix_only
@pytest.mark.parametrize("create_link", [Path.hardlink_to, Path.symlink_to])
def test_save_writes_through_a_link(engel_model, path, create_link):
    engel_model.fit(0.2).save(path)
    create_link(link := path.with_name("link.json"), path)
    engel_model.fit(0.8).save(link)
    assert qrci.load(path).taus == [0.8]
    assert set(path.parent.iterdir()) == {path, link}


# The sizes are far above the limits, but harmless if a check is ever lost.
@pytest.mark.parametrize(
    "code",
    [
        "'a' * 10**7",
        "10**3 * ([0] * 10**3)",
        "[[0] * 3000] * 3000",
        "np.multiply('a', 10**7)",
        "10 ** 10**5",
        "pow(exp=10**5, base=10)",
        "np.square(np.square(2**2000))",
        "1 << 10**7",
        "round(1, ndigits=-(10**5))",
        "'%10000000d' % 1",
        "'%*d' % (10**7, 1)",
        "np.add([[0]] * 3000, [0] * 3000)",
        "pmax([[0]] * 3000, [0] * 3000)",
        "np.exp([[0]] * 3000) < [0] * 3000",
        "te(" + "[[0, 0]], " * 20 + ")",
    ],
)
def test_load_rejects_an_oversized_constant(mixed_dtype_frame, path, code):
    QuantReg.from_formula("y ~ log(x)", mixed_dtype_frame).fit().save(path)
    content = json.loads(path.read_text().replace("log(x)", f"I({code})"))
    content["encoder"]["factors"][-1]["transforms"] = [{"constraints": None}] * ("te(" in code)
    path.write_text(json.dumps(content))
    with pytest.raises(errors.FormatError, match=r"fit\.json.*(exceeds the limit|format width)"):
        qrci.load(path)


@pytest.mark.parametrize("code", ["I(g * 10**5 == k)", "I((g + '%99999d') % k == g)"])
def test_predict_rejects_an_oversized_value_from_a_column(mixed_dtype_frame, path, code):
    QuantReg.from_formula("y ~ I((g == 'a') & (k > 2))", mixed_dtype_frame).fit().save(path)
    path.write_text(path.read_text().replace("I((g == 'a') & (k > 2))", code))
    with pytest.raises(errors.InputError, match=r"exceeds the limit|format width"):
        qrci.load(path).predict(mixed_dtype_frame)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"degree": 2, "raw": true', '"degree": 10000000000, "raw": true', "degree 10,000,000,000"),
        ('"degree": 3, "raw": false', '"degree": 4, "raw": false', "degree 4 but 3 steps"),
        ('"degree": 2', '"degree": 2.5', "degree is 2.5"),
        ('"Intercept": [0, 1]', '"Intercept": [0, "a"]', "span of 'Intercept'"),
        ('"Intercept": [0, 1]', '"Intercept": [0, null]', "span of 'Intercept'"),
        ("[5, 8]", "[5, 10000000000]", "10000000000 columns, not 4 and 8"),
        ('["a", "b", "c"]', '["a", "a", "c"]', "duplicates"),
        ('["a", "b", "c"]', '[["a"], "b", "c"]', "unhashable"),
    ],
)
def test_load_rejects_a_damaged_formula(mixed_dtype_frame, path, old, new, message):
    QuantReg.from_formula(
        "y ~ g + poly(x, 2, raw=True) + poly(z, 3)", mixed_dtype_frame
    ).fit().save(path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(errors.FormatError, match=message):
        qrci.load(path)


def test_load_accepts_a_reformatted_file(path):
    original = FORMAT_1 / "plain.json"
    text = json.dumps(
        json.loads(original.read_text()), indent=2, sort_keys=True, ensure_ascii=False
    )
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    saved, expected = qrci.load(path, {"squash": squash}), load_result(original)
    assert saved.predict(make_frame(12)).equals(expected.predict(make_frame(12)))
    assert saved.summary().rows == expected.summary().rows
