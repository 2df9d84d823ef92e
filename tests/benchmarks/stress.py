"""Run many degenerate problems through the solver and the kernels, with bounds checking on.

Usage: python tests/benchmarks/stress.py [COUNT]. Add each seed that fails to test_degenerate.py.
"""

import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from joblib import Parallel, delayed


def check_seeds(seeds):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from degeneracy import (
        check,
        check_censored,
        check_constraints,
        check_groups,
        check_hard_cases,
        check_lasso,
        check_panel,
        check_panel_terms,
        check_tall,
    )

    warnings.simplefilter("error", RuntimeWarning)
    extra_checks = [
        check_panel,
        check_lasso,
        check_constraints,
        check_panel_terms,
        check_groups,
        check_tall,
        check_censored,
    ]
    failures = []
    for seed in seeds:
        try:
            check(seed)
            if seed % 10_000 == 1:
                check_hard_cases(seed // 10_000 + 1)
            if seed % 10 < len(extra_checks):
                extra_checks[seed % 10](seed // 10)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            failures.append(f"{seed}: {error!r:.80} at {Path(frame.filename).name}:{frame.lineno}")
            print(failures[-1], file=sys.stderr, flush=True)
    return failures


if __name__ == "__main__":
    problem_count = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    blocks = [range(i, min(i + 1000, problem_count)) for i in range(0, problem_count, 1000)]
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=cache_directory)
        block_failures = Parallel(-1, verbose=10)(delayed(check_seeds)(seeds) for seeds in blocks)
    failures = [line for block in block_failures for line in block]
    print(*failures, f"{len(failures)} of {problem_count:,} problems failed", sep="\n")
    sys.exit(bool(failures))
