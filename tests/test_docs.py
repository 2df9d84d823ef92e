"""The README, the manual, the docstrings, the notebooks and the example scripts all run."""

import doctest
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import qrci
from qrci.inference.registry import METHODS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page):
    """Return each Python block, with the output block that directly follows it, if any."""
    pattern = r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", list(filter(extract_code_blocks, PAGES)), ids=lambda page: page.name
)
def test_page_code_prints_the_documented_output(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for code, expected_output in extract_code_blocks(page):
        exec(compile(code, page.name, "exec", dont_inherit=True), namespace)
        assert expected_output in capsys.readouterr().out


def test_relative_link_targets_exist():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_api_reference_lists_public_modules_whose_exports_exist():
    listed = re.findall(r"automodule:: (\S+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    modules = [importlib.import_module(name) for name in listed]
    public = (f"qrci.{m.name}" for m in pkgutil.iter_modules(qrci.__path__) if m.name[0] != "_")
    assert set(public) - set(listed) == {"qrci.models", "qrci.plotting"}
    assert all(hasattr(module, name) for module in modules for name in module.__all__)


def test_method_docstrings_have_notes_references_and_examples():
    for method in METHODS.values():
        assert all(f"{part}\n" in method.__doc__ for part in ("Notes", "References", "Examples"))


def test_doctests_pass():
    names = (module.name for module in pkgutil.walk_packages(qrci.__path__, "qrci."))
    counts = [tuple(doctest.testmod(importlib.import_module(name))) for name in names]
    failed, attempted = np.sum(counts, axis=0)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.ipynb")), ids=lambda p: p.name)
def test_notebook_runs_and_outputs_a_figure(path):
    stored = nbformat.read(path, 4)
    for notebook in (stored, NotebookClient(nbformat.read(path, 4), timeout=200).execute()):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert any("image/png" in output.get("data", {}) for output in outputs)


def run_script(name, *args, cwd):
    command = [sys.executable, ROOT / "examples" / name, *args]
    # Starting joblib's workers would take longer than the few runs.
    env = os.environ | {"MPLBACKEND": "agg", "LOKY_MAX_CPU_COUNT": "1"}
    return subprocess.run(
        command, capture_output=True, text=True, check=True, cwd=cwd, env=env
    ).stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("quickstart.py", "0.5602"),
        ("coverage_study.py . --reps 2", "Coverage at n = 200"),
        ("qmet_simulation.py level --runs 2", "genotypes"),
        ("panel_study.py clusters --runs 2", "two-way"),
        ("panel_dependence_study.py slopes rows --runs 1", "outliers"),
        ("censoring_study.py last_tau --runs 1", "study ends"),
        ("limits_study.py large --runs 1", "rounded"),
        ("count_study.py large --runs 1", "large"),
        ("survey_study.py rows --runs 1", "a tenth"),
        ("location_scale_study.py periods --runs 1", "chi2"),
        ("imputation_study.py quantile --runs 1", "quantile"),
        ("hits_study.py extras --runs 2", "family-wise"),
        ("penalty_study.py constraints bands --runs 1", "simultaneous"),
        ("time_study.py hard conformal --runs 1", "seasonal"),
        ("size_study.py across_taus curve_bands --runs 1", "equal slopes"),
    ],
)
def test_example_script_prints_expected_text(command, expected, tmp_path):
    assert expected in run_script(*command.split(), cwd=tmp_path)


@pytest.mark.parametrize(("row_count", "message"), [(0, "no mutation occurs"), (150, "--splits 0")])
def test_hiv_example_rejects_too_few_rows(tmp_path, row_count, message):
    lines = [f"{1 + i % 7 + 9 * (i % 2)}\t{'K103N' * (i % 2)}" for i in range(row_count)]
    (tmp_path / "table.tsv").write_text("\n".join(["EFV\tCompMutList", *lines]))
    with pytest.raises(subprocess.CalledProcessError) as exc_info:
        run_script("hiv_study.py", "table.tsv", cwd=tmp_path)
    assert message in exc_info.value.stderr
    if row_count:
        assert "103N" in run_script("hiv_study.py", "table.tsv", "--splits", "0", cwd=tmp_path)


def test_hiv_example_selects_the_mutation_with_an_effect(tmp_path):
    rng, names = np.random.default_rng(0), np.array(["K103NS", "M41L", "Y181C", "A272P"])
    has_mutation = rng.random((260, 4)) < 0.3
    fold_resistance = 10 ** (1.5 * has_mutation[:, 2] + 0.3 * rng.normal(size=260))
    rows = [
        f"{f:.2f}\t{', '.join(names[row])}"
        for f, row in zip(fold_resistance, has_mutation, strict=True)
    ]
    (tmp_path / "table.tsv").write_text("\n".join(["EFV\tCompMutList", "NA\tM41L", *rows]))
    output = run_script("hiv_study.py", "table.tsv", "--splits", "2", cwd=tmp_path)
    assert "260 isolates, 4 mutations" in output
    assert re.search(r"\n181C +1 ", output)
    assert (tmp_path / "hiv_study.png").exists()
