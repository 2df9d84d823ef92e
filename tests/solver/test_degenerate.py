import pytest
from degeneracy import check, check_censored, check_tall
from hypothesis import given, settings
from hypothesis import strategies as st

# Regression seeds, from failures in tests/benchmarks/stress.py.
REGRESSION_SEEDS = [
    1241,
    1633,
    2277,
    2654,
    3358,
    3746,
    4488,
    4571,
    4796,
    5074,
    5095,
    6987,
    7817,
    8657,
    9107,
    66928,
]


@pytest.mark.parametrize("seed", REGRESSION_SEEDS)
def test_solver_and_kernels_match_highs_on_regression_seeds(seed):
    check(seed)


@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_solver_and_kernels_match_highs(seed):
    check(seed)


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_tall_fit_has_zero_duality_gap(seed):
    check_tall(seed)


def test_censored_process_matches_highs():
    for seed in [*range(60), 122, 229, 320, 632, 648, 721, 727]:
        check_censored(seed)
