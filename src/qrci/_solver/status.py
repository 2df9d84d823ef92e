"""Status codes of the compiled solvers and the refitters.

They are plain integers, which numba compiles into the kernels as constants.
"""

SOLVED = 0
# The objective has no minimum.
UNBOUNDED = 1
# The kernel found no optimality certificate, so the caller falls back to HiGHS.
FAILED = 2
# The rows with positive weight do not have full column rank.
SINGULAR = 3
# The kernel reached its limit on pivots, and can be called again to continue.
ITERATION_LIMIT = 4
