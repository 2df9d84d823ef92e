"""Parallel execution on threads, processes or a cluster, with identical results on each."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from numbers import Integral
from operator import call
from typing import Any

import numpy as np
lazy import joblib
lazy from threadpoolctl import get_cached_controller
lazy from tqdm import tqdm

from qrci._typing import Seed
from qrci._validation import check_choice
from qrci.errors import InputError

# The seconds before a progress bar appears, and between two log messages.
_PROGRESS_DELAY, _LOG_INTERVAL = 2.0, 30.0
# Measured: multithreaded BLAS is slower from this many cells and this many rows per column.
_MIN_TALL_CELLS, _MIN_TALL_ROWS_PER_COLUMN = 100_000, 1000
# A matrix of up to this many cells fits in the cache, and is too small to benefit from threads.
_MAX_SINGLE_BLOCK_CELLS = 2**20
# The target number of cells in each row block of a larger matrix.
_BLOCK_CELLS = 2**17
# The thread pool for row blocks, and the thread count including the calling thread.
_row_block_pool: ContextVar[tuple[ThreadPoolExecutor | None, int]] = ContextVar(
    "row_block_pool", default=(None, 1)
)


class ProgressLogger:
    """Logs the progress of a long computation that has no progress bar."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.start_time = self._last_log_time = time.monotonic()

    def log_progress(self, status: str) -> None:
        """Log ``status`` at most once per interval, as a warning: lower levels are hidden."""
        if (now := time.monotonic()) - self._last_log_time >= _LOG_INTERVAL:
            self._last_log_time, elapsed = now, now - self.start_time
            logging.getLogger("qrci").warning("qrci %s: %s after %d s", self.label, status, elapsed)


def _get_blas_thread_counts() -> dict[str, int]:
    """Return the thread limit of each loaded BLAS library, by its file path."""
    libraries = get_cached_controller().lib_controllers
    return {lib.filepath: lib.num_threads for lib in libraries if lib.user_api == "blas"}


class _SingleThreadedBlas(threading.local):
    """Limits BLAS to one thread while tasks call it concurrently, which is twice as fast.

    OpenBLAS's limit is process-wide, and threadpoolctl lets only the thread that set it restore it.
    So each thread restores exactly the limits that it lowered. It skips a library that is already
    at one thread, since it would otherwise restore another thread's temporary limit.
    """

    # Shared by all threads: no limit may be lowered between reading it and recording it.
    _lock = threading.Lock()

    def __init__(self) -> None:
        self._limiters: list[Any] = []

    def __enter__(self) -> None:
        if self._limiters:
            # This thread is already inside the context, and reading the limits takes 50 us.
            self._limiters.append(nullcontext())
            return
        with self._lock:
            paths = [path for path, count in _get_blas_thread_counts().items() if count > 1]
            limiter = get_cached_controller().select(filepath=paths).limit(limits=1)
            self._limiters.append(limiter.__enter__())

    def __exit__(self, *exc_info: object) -> None:
        self._limiters.pop().__exit__(*exc_info)


single_threaded_blas = _SingleThreadedBlas()


@contextmanager
def limit_blas_threads(n: int, p: int) -> Iterator[None]:
    """For a tall n by p matrix, limit BLAS to one thread and use its thread count for row blocks.

    BLAS threads give little speedup on few columns, and they busy-wait after each call.
    """
    is_tall = n * p >= _MIN_TALL_CELLS and n >= _MIN_TALL_ROWS_PER_COLUMN * p
    thread_count = min(_get_blas_thread_counts().values(), default=1) if is_tall else 1
    if thread_count == 1:
        yield
        return
    # The pool starts its threads only when there are enough row blocks to use them.
    with single_threaded_blas, ThreadPoolExecutor(thread_count - 1) as pool:
        token = _row_block_pool.set((pool, thread_count))
        try:
            yield
        finally:
            _row_block_pool.reset(token)


def map_row_blocks[Result](function: Callable[[slice], Result], n: int, p: int) -> list[Result]:
    """Return ``function(rows)`` for each row block, on the row block pool if one is active.

    All calls run in this process, so ``function`` may write to its rows of an array.
    """
    if n * p <= _MAX_SINGLE_BLOCK_CELLS:
        return [function(slice(0, n))]
    tasks = list(iter_row_blocks(n, p))
    pool, thread_count = _row_block_pool.get()
    if pool is None or len(tasks) < 2 * thread_count:
        return list(map(function, tasks))

    def run_batch(span: range) -> list[Result]:
        return [function(tasks[i]) for i in span]

    local_span, *pool_spans = split_range(len(tasks), -(-len(tasks) // thread_count))
    # Each thread gets a copy of the context, which contains numpy's floating-point error state.
    futures = [pool.submit(copy_context().run, run_batch, span) for span in pool_spans]
    return [*run_batch(local_span), *(result for future in futures for result in future.result())]


def iter_row_blocks(n: int, p: int) -> Iterator[slice]:
    """Split n rows of p columns into blocks that fit in the CPU cache."""
    size = max(_BLOCK_CELLS // max(p, 1), 4 * p)
    return (slice(i, i + size) for i in range(0, n, size))


def derive_seed(rng: Seed) -> int:
    """Return the integer seed from which the random stream of every block is derived."""
    return int(np.random.default_rng(0 if rng is None else rng).integers(2**63))


def create_rng(seed: int, *key: int) -> np.random.Generator:
    """Return the generator for ``seed`` and ``key``. Distinct keys give independent streams."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=key)))


def split_range(total: int, max_size: int) -> list[range]:
    """Split ``range(total)`` into nearly equal blocks of at most ``max_size`` items."""
    count = -(-total // max(max_size, 1))
    return [range(total * i // count, total * (i + 1) // count) for i in range(count)]


def check_jobs(n_jobs: object) -> None:
    """Raise unless ``n_jobs`` is None or a nonzero integer."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise InputError(f"n_jobs must be None or a nonzero integer; got {n_jobs!r}.")


def run_tasks[Task, Result](
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    n_jobs: int | None,
    progress: bool | None,
    label: str,
    prefer: str = "threads",
) -> list[Result]:
    """Return ``function(task)`` for each task, on joblib's active backend.

    Bind large data to ``function`` rather than to the tasks: a cluster receives it only once.
    """
    check_jobs(n_jobs)
    check_choice(progress, "value of progress", (None, True, False))
    if progress is None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        delay = _PROGRESS_DELAY if "ipykernel" in sys.modules or is_terminal else np.inf
    else:
        delay = 0 if progress else np.inf
    results, progress_bar = [], None
    logger = ProgressLogger(label)
    with closing(_iter_results(function, tasks, n_jobs, prefer)) as result_iterator:
        try:
            for result in result_iterator:
                results.append(result)
                if progress_bar is not None:
                    progress_bar.update()
                elif time.monotonic() - logger.start_time >= delay:
                    progress_bar = tqdm(
                        desc=label, total=len(tasks), initial=len(results), unit="block"
                    )
                elif progress is None:
                    logger.log_progress(f"{len(results):,} of {len(tasks):,} blocks")
        finally:
            if progress_bar is not None:
                progress_bar.close()
    return results


@cache
def _count_cpus() -> int:
    return int(joblib.cpu_count())


def _get_default_n_jobs(backend: joblib.ParallelBackendBase) -> int:
    """Return -1 for all CPUs or, inside a joblib worker, that worker's thread limit."""
    return int(os.environ.get("NUMBA_NUM_THREADS", 1)) if backend.nesting_level else -1


def _run_on_dask[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], backend: joblib.ParallelBackendBase
) -> Generator[Result]:
    """Submit to the Dask client directly: joblib runs locally while a cluster has one thread."""
    # This submits a task, without which an adaptive cluster would start no worker.
    backend.effective_n_jobs(-1)
    # Broadcast to every worker, so that the data are sent once and survive a worker's exit.
    [remote_function] = backend.client.scatter([function], broadcast=True, hash=False)
    futures = backend.client.map(call, [remote_function] * len(tasks), list(tasks), pure=False)
    try:
        with backend.retrieval_context():
            yield from (future.result() for future in futures)
    finally:
        backend.client.cancel(futures)


def _iter_results[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], n_jobs: int | None, prefer: str
) -> Generator[Result]:
    if n_jobs == 1 or len(tasks) <= 1:
        yield from map(function, tasks)
        return
    backend = joblib.parallel.get_active_backend(prefer=prefer)[0]
    # With prefer="threads", joblib defaults to n_jobs=1, so query it without a preference.
    n_jobs = n_jobs or joblib.parallel.get_active_backend()[1] or _get_default_n_jobs(backend)
    if n_jobs == 1:
        yield from map(function, tasks)
        return
    if isinstance(backend, joblib.parallel.ThreadingBackend):
        # joblib polls for results every 10 ms, which is longer than most bootstraps take.
        pool = ThreadPoolExecutor(n_jobs if n_jobs > 0 else max(_count_cpus() + 1 + n_jobs, 1))
        try:
            yield from pool.map(function, tasks)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return
    if hasattr(backend, "client"):
        yield from _run_on_dask(function, tasks, backend)
        return
    return_as = "generator" if backend.supports_return_generator else "list"
    parallel = joblib.Parallel(n_jobs, prefer=prefer, return_as=return_as)
    yield from parallel(joblib.delayed(call)(function, task) for task in tasks)
