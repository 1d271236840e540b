import numpy as np
import pytest

from kernels.factorization.gram_cache import GramCache
from rankfill import observe

FACTORS = (np.ones((100, 2)), np.ones((100, 2)))


@pytest.fixture
def cache():
    return GramCache(observe(np.ones((100, 100))), 2, np.float32)


def test_cache_expires_when_accumulated_steps_are_large(cache):
    assert not cache.is_valid
    assert not cache.record_sweep(change=0.1, min_term_norm=1, rate=0.5, factors=FACTORS)
    assert cache.is_valid
    assert cache.record_sweep(change=0.1, min_term_norm=1, rate=0.5, factors=FACTORS)
    assert not cache.is_valid


def test_cache_expires_when_step_grows_after_reuse(cache):
    assert not cache.record_sweep(change=0.01, min_term_norm=1, rate=2, factors=FACTORS)
    assert cache.record_sweep(change=0.02, min_term_norm=1, rate=2, factors=FACTORS)


def test_cache_expires_when_few_rows_dominate_a_factor(cache):
    assert cache.record_sweep(change=0.01, min_term_norm=1, rate=0.5, factors=(FACTORS[0], np.eye(100, 2)))


def test_cache_omits_factor_with_few_entries_per_row():
    cache = GramCache(observe(np.ones((200, 3))), 2, np.float32)
    assert [len(stack) for stack in cache.matrices] == [0, 3]
