"""Threads, processes, Dask clusters, imports, and the absence of side effects."""

import importlib
import multiprocessing
import os
import pickle
import random
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal
from oracles import METHODS, make_balanced_panel, make_linear_data
lazy from distributed import Client, LocalCluster, get_worker

import qrci
from qrci import QuantReg, _parallel, inference, qmet, simulation

SOURCE = Path(qrci.__file__).parent


def run_python(code, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=200, **options
    )


def test_nid_summary_does_not_import_numba_matplotlib_or_scipy_stats():
    code = """
        import sys
        from qrci import QuantReg, datasets
        QuantReg.from_formula("foodexp ~ income", datasets.load_engel()).fit().summary(se="nid")
        print([name for name in ("numba", "matplotlib", "scipy.stats") if name in sys.modules])
    """
    assert run_python(code).stdout.strip() == "[]"


def test_every_public_callable_has_a_signature_without_matplotlib():
    code = """
        import importlib, inspect, sys
        sys.modules["matplotlib"] = None
        names = "qrci qrci.datasets qrci.inference qrci.interop qrci.qmet qrci.results"
        modules = map(importlib.import_module, [*names.split(), "qrci.simulation", "qrci.sklearn"])
        public = [getattr(module, name) for module in modules for name in module.__all__]
        methods = [
            method
            for cls in filter(inspect.isclass, public)
            for name, method in inspect.getmembers(cls, inspect.isroutine)
            if not name.startswith("_")
        ]
        for function in filter(callable, [*public, *methods]):
            print(function.__qualname__, inspect.signature(function))
    """
    output = run_python(code).stdout
    assert re.search(r"BaseResults.plot \(.*-> Figure", output)
    assert "Model.from_formula (formula" in output


def test_plots_without_matplotlib_name_the_plot_extra():
    code = """
        import sys, pytest
        sys.modules["matplotlib"] = None
        from qrci import QuantReg, datasets
        path = QuantReg.from_formula("foodexp ~ income", datasets.load_engel()).fit([0.4, 0.6])
        for plot in (lambda: path.plot(se="nid"), lambda: path.plot_fit("income")):
            print(pytest.raises(ImportError, plot).value)
    """
    assert run_python(code).stdout.count("plot extra") == 2


def test_inputs_and_global_state_are_not_mutated():
    (y, X), weights = make_linear_data(300, 3), np.linspace(1, 2, 300)

    def run_analyses():
        QuantReg(y, X, weights=weights).fit().compare(METHODS)
        qmet.forward_select(y, X, n_boot=99)
        simulation.coverage("normal", reps=3)

    def get_state():
        rng_states = (random.getstate(), np.random.get_state())  # noqa: NPY002
        flags = [array.flags.writeable for array in (y, X, weights)]
        return pickle.dumps((y, X, weights, flags, rng_states, np.geterr())), list(warnings.filters)

    before = get_state()
    run_analyses()
    assert get_state() == before


def get_blas_thread_counts():
    libraries = threadpoolctl.threadpool_info()
    return {library["num_threads"] for library in libraries if library["user_api"] == "blas"}


@pytest.fixture
def two_blas_threads():
    """Set the limit and release its ownership, so that other threads can change it."""
    importlib.import_module("scipy.linalg")  # loads the second BLAS library
    limiter = threadpoolctl.threadpool_limits(2, "blas")
    threadpoolctl.OpenBLASController.clear_controlling_thread()
    yield
    with limiter:
        pass


@pytest.mark.usefixtures("two_blas_threads")
@pytest.mark.parametrize("exit_order", [(0, 1), (1, 0)])
def test_blas_limit_is_restored_whichever_thread_exits_last(exit_order):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for pool in (pools := (first, second)):
            pool.submit(_parallel.single_threaded_blas.__enter__).result()
            assert pool.submit(get_blas_thread_counts).result() == {1}
        for index in exit_order:
            pools[index].submit(_parallel.single_threaded_blas.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == {2}
        with threadpoolctl.threadpool_limits(1, "blas"):
            assert get_blas_thread_counts() == {1}


@pytest.mark.usefixtures("two_blas_threads")
def test_concurrent_inference_restores_blas_and_does_not_depend_on_n_jobs():
    result = QuantReg.from_formula("y ~ x + z | unit", make_balanced_panel(100, 5)).fit(0.7)
    with ThreadPoolExecutor(3) as pool:
        standard_errors = list(pool.map(lambda k: result.infer(n_boot=99, n_jobs=k).bse, (1, 2, 3)))
    assert get_blas_thread_counts() == {2}
    assert_array_equal(standard_errors[1:], standard_errors[:-1])


@pytest.mark.usefixtures("two_blas_threads")
def test_threaded_coverage_study_restores_blas():
    def draw_design(rng, n, tau):
        return rng.normal(size=n), rng.normal(size=(n, 65)), np.zeros(65)

    simulation.coverage(draw_design, [inference.Boot(n_boot=20)], n=5001, reps=2, n_jobs=2)
    assert get_blas_thread_counts() == {2}


def test_long_computation_logs_progress_without_a_terminal(monkeypatch, caplog):
    model = QuantReg.from_formula("y ~ x + z | unit", make_balanced_panel(100, 5))
    model.fit().infer(n_boot=40)
    assert not caplog.messages
    monkeypatch.setattr(_parallel, "_LOG_INTERVAL", 0)
    model.fit().infer(n_boot=40)
    assert {"qrci fit", "qrci bootstrap"} <= {line.split(":")[0] for line in caplog.messages}


def test_concurrent_fits_of_one_model_match_sequential_fits():
    model = QuantReg(*make_linear_data(2000, 4))

    def compute_intervals(tau):
        table = model.fit(tau).compare(["nid", "rnid", inference.WXY(n_boot=150)])
        return table[["lower", "upper"]]

    taus = np.linspace(0.2, 0.8, 12)
    with ThreadPoolExecutor(6) as pool:
        assert_array_equal(
            list(pool.map(compute_intervals, taus)), [compute_intervals(tau) for tau in taus]
        )


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
@pytest.mark.parametrize(
    "start_method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_worker_process_results_match_the_parent_process(engel_model, start_method):
    result = engel_model.fit()
    calls = [partial(result.conf_int, se="nid"), partial(result.conf_int, se="xy", n_jobs=2)]
    expected = [call() for call in calls]
    calls[0] = partial(engel_model.fit().conf_int, se="nid")
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        assert_allclose([pool.submit(call).result(100) for call in calls], expected)


def test_kernels_run_without_a_writable_cache(tmp_path):
    # A regular file at each cache directory's path prevents writes, even by root.
    shutil.copytree(SOURCE, tmp_path / "qrci", ignore=shutil.ignore_patterns("__pycache__"))
    for blocked in (tmp_path / "qrci/_solver/kernels/__pycache__", tmp_path / "home"):
        blocked.touch()
    cache_variables = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home")
    )
    code = """
        from qrci import QuantReg, datasets, __file__
        model = QuantReg.from_formula("foodexp ~ income", datasets.load_engel())
        print(__file__, model.fit().bse.min())
    """
    package_file, standard_error = run_python(
        code, cwd=tmp_path, env=os.environ | cache_variables
    ).stdout.rsplit(maxsplit=1)
    assert Path(package_file).is_relative_to(tmp_path)
    assert_allclose(float(standard_error), 0.0353, rtol=0.1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_sigint_stops_a_long_bootstrap(n_jobs):
    code = f"""
        import signal, numpy as np
        from qrci import QuantReg
        signal.signal(signal.SIGINT, signal.default_int_handler)
        X = np.random.default_rng(0).normal(size=(200_000, 9))
        QuantReg(X[:, 0], X[:, 1:]).fit().infer("wxy", n_boot=10**6, n_jobs={n_jobs}, progress=True)
    """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)], stderr=subprocess.PIPE
    ) as process:
        try:
            assert b"bootstrap" in process.stderr.read(20)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()


def test_dask_results_match_serial_results_despite_a_worker_crash(tmp_path):
    serializations, stopped, started = [], tmp_path / "stopped", tmp_path / "started"

    class CrashingWXY(inference.WXY):
        """Counts its serialisations, and terminates worker 0 at that worker's second block."""

        def __getstate__(self):
            serializations.append(1)
            return vars(self)

        def perturb(self, fit, rng, size):
            if get_worker().name == 0:
                if started.exists() and not stopped.exists():
                    stopped.touch()
                    os._exit(1)
                started.touch()
            return inference.WXY.perturb(self, fit, rng, size)

    def count_transitions(dask_scheduler):
        return dask_scheduler.transition_counter

    y, X = make_linear_data(20_000, 5)
    result, X_wide = QuantReg(y, X).fit(), np.random.default_rng(0).uniform(size=(200, 400))
    np.save(tmp_path / "wide.npy", X_wide)
    X_mapped = np.load(tmp_path / "wide.npy", mmap_mode="r")
    jobs = [
        lambda **options: qmet.marginal_test(y[:200], X_wide, **options).null_distribution,
        lambda **options: (
            qmet.marginal_test(y[:200], X_wide, method="score", **options).null_distribution
        ),
        lambda **options: qmet.marginal_test(y[:200], X_mapped, n_boot=9, **options).table,
        lambda **options: (
            simulation.coverage("normal", ["nid", "xy"], 40, reps=60, **options).table
        ),
    ]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, local_directory=str(tmp_path), **options) as cluster,
        Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        for job in jobs:
            transition_count = client.run_on_scheduler(count_transitions)
            assert_allclose(job(), job(n_jobs=1), rtol=1e-10)
            assert client.run_on_scheduler(count_transitions) > transition_count
        draws = result.infer(CrashingWXY(n_boot=800)).draws
    assert stopped.exists()
    assert len(serializations) <= 3  # of 100 blocks
    assert_allclose(draws, result.infer("wxy", n_boot=800, n_jobs=1).draws, rtol=1e-10)


def test_changed_callee_invalidates_the_kernel_cache(tmp_path):
    """Simulate an upgrade, which replaces the source files and keeps numba's cache."""
    shutil.copytree(SOURCE, tmp_path / "qrci", ignore=shutil.ignore_patterns("__pycache__"))
    kernel_directory = tmp_path / "qrci/_solver/kernels"
    header = "from qrci._solver.kernels.jit import compile_kernel\n"
    caller = (
        "from qrci._solver.kernels.callee import inner\n"
        "@compile_kernel\ndef outer():\n    return inner()\n"
    )
    (kernel_directory / "caller.py").write_text(header + caller)
    code = (
        "from qrci._solver.kernels.caller import outer; print(outer(), len(outer.stats.cache_hits))"
    )
    outputs = []
    for value in (1, 1, 22):
        (kernel_directory / "callee.py").write_text(
            f"{header}@compile_kernel\ndef inner():\n    return {value}\n"
        )
        outputs.append(run_python(code, cwd=tmp_path).stdout.split())
    assert outputs == [["1", "0"], ["1", "1"], ["22", "0"]]


def test_fits_do_not_conflict_with_the_callers_highs_thread_setting():
    code = """
        import highspy
        from qrci import QuantReg, datasets
        for threads in (1, 3, 2):
            print(QuantReg.from_formula("foodexp ~ income", datasets.load_engel()).fit().objective)
            highs = highspy.Highs()
            highs.setOptionValue("output_flag", False)
            highs.setOptionValue("threads", threads)
            highs.addConstr(highs.addVariable(0, 1) <= 0.5)
            assert highs.run() == highspy.HighsStatus.kOk
    """
    assert_allclose(np.array(run_python(code).stdout.split(), dtype=float), [8779.966324] * 3)


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
@pytest.mark.parametrize("backend", ["multiprocessing", "loky", "threading", "sequential"])
def test_results_do_not_depend_on_the_joblib_backend(backend):
    model = QuantReg(*make_linear_data(3000, 3))
    with joblib.parallel_config(backend=backend):
        actual = model.fit().bse
    assert_allclose(actual, model.fit().infer(n_jobs=1).bse, rtol=1e-10)


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_thread_count_is_limited_inside_a_joblib_worker(backend, monkeypatch):
    def count_threads_used():
        def job(_):
            time.sleep(0.02)
            return threading.get_ident()

        return len(set(_parallel.run_tasks(job, range(8), None, False, "")))

    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    parallel = joblib.Parallel(max(joblib.cpu_count(), 2), backend=backend)
    assert parallel(joblib.delayed(count_threads_used)() for _ in range(2)) == [1, 1]
    assert count_threads_used() == min(joblib.cpu_count(), 8)


def test_adaptive_dask_cluster_scales_up_from_zero_workers(tmp_path):
    model = QuantReg(*make_linear_data(3000, 3))
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=0, local_directory=str(tmp_path), **options) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=50)
        with Client(cluster), joblib.parallel_config(backend="dask"):
            actual = model.fit().bse
    assert_allclose(actual, model.fit().bse, rtol=1e-10)
