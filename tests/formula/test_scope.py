"""Lazy imports in the caller's scope, and f-strings in a term."""

import pickle
import runpy
import sys
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose

import qrci
from qrci import QuantReg, errors


@pytest.fixture
def fit_in_script(mixed_dtype_frame, tmp_path, monkeypatch):
    """Fit a formula in a script whose lazy imports have not been used yet."""
    (tmp_path / "lazy_helper.py").write_text("POWER = 3\ndef sqrt(x): return x**POWER\n")
    script = """
        lazy import lazy_helper
        lazy import numpy as numbers
        lazy from lazy_helper import POWER, sqrt
        lazy from absent_module import log
        from qrci import QuantReg

        def cube(x):
            return x if x is None else sqrt(x)

        def cube_unless_none(x):
            return log(x) if x is None else x**POWER

        result = QuantReg.from_formula(formula, data).fit()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda formula: runpy.run_path(
        tmp_path / "script.py", {"formula": formula, "data": mixed_dtype_frame}
    )["result"]
    sys.modules.pop("lazy_helper", None)


@pytest.mark.parametrize(
    "term",
    [
        "sqrt(x)",
        "I(x**POWER)",
        "lazy_helper.sqrt(x)",
        "numbers.power(x, 3)",
        "cube(x)",
        "cube_unless_none(x)",
    ],
)
def test_lazy_import_is_resolved_and_pickled(mixed_dtype_frame, fit_in_script, term):
    result = fit_in_script(f"y ~ {term}")
    assert_allclose(result.model.exog[:, 1], mixed_dtype_frame.x**3)
    assert_allclose(
        pickle.loads(pickle.dumps(result)).predict(mixed_dtype_frame), result.fittedvalues
    )


def test_lazy_import_is_saved(mixed_dtype_frame, fit_in_script, tmp_path):
    result, path = (
        fit_in_script("y ~ sqrt(x) + I(z**POWER) + numbers.exp(z)"),
        tmp_path / "fit.json",
    )
    result.save(path)
    with pytest.raises(errors.InputError, match="calls 'sqrt'"):
        qrci.load(path)
    saved = qrci.load(path, functions={"sqrt": lambda x: x**3})
    assert_allclose(saved.predict(mixed_dtype_frame), result.fittedvalues)


def test_failed_lazy_import_does_not_fall_back_to_the_library(fit_in_script):
    with pytest.raises(errors.InputError, match="lazy import of 'log' failed"):
        fit_in_script("y ~ log(x)")


@pytest.mark.parametrize(
    "literal",
    [
        "f'{v}/{v}'",
        "f'{v}-{v}'",
        "f'{v:>3}'",
        "f'{v=}'",
        "f'{{{v}}}'",
        "F'{v},{v}'",
        "f'{v}({v}'",
        "rf'{v}+'",
        "f'{v}:{v}'",
    ],
)
def test_f_string_is_unchanged_or_rejected(mixed_dtype_frame, literal):
    formula = f"y ~ 0 + C(k.map(lambda v: {literal}))"
    try:
        names = QuantReg.from_formula(formula, mixed_dtype_frame).exog_names
    except errors.InputError:
        assert "f-string" in str(sys.exception())
    else:
        labels = sorted(eval(literal, {"v": v}) for v in np.unique(mixed_dtype_frame.k).tolist())
        assert [name.rpartition("[")[2][:-1] for name in names] == labels


def test_f_string_that_the_parser_preserves_is_accepted(mixed_dtype_frame):
    names = QuantReg.from_formula(
        "y ~ 0 + C(k.map(lambda v: f'k_{v}'))", mixed_dtype_frame
    ).exog_names
    assert names[0].endswith("[k_1]")
