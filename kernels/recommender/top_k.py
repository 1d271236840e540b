"""The largest unobserved entries in each row of a factored matrix, found without forming the matrix."""

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.blas import limit_blas_threads
from kernels.runtime.jit import kernel
from kernels.runtime.parallel import map_in_threads
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR

# A block of float32 scores takes 512 KiB, about the size of a second-level CPU cache.
_USER_BLOCK_SIZE = 256
_ITEM_BLOCK_SIZE = 512

# The Cauchy-Schwarz bound on a score is multiplied by this factor, to cover float32 rounding. Empirical.
_TOP_K_BOUND_MARGIN = 1.0001


def find_top_columns(left: Array, right: Array, observed: Observed, rows: Array, count: int) -> Array:
    """Return the `count` unobserved columns with the largest ``left @ right.T`` for each of `rows`, in order.

    A row with too few unobserved columns is padded with -1. Columns are scanned by decreasing norm, and a row
    is finished when the Cauchy-Schwarz bound excludes all that remain.
    """
    # Centering shifts all scores of a row equally, and preserves significant digits in float32.
    right = right - right.mean(axis=0)
    is_varying = right.any(axis=0)
    max_magnitude = np.abs(right).max(initial=0)
    if max_magnitude != 0:
        right /= max_magnitude
    right = right[:, is_varying]
    item_norms = np.linalg.norm(right, axis=1)
    item_order = np.argsort(-item_norms, kind="stable")
    sorted_right = right[item_order].astype(np.float32)
    indptr = np.append(observed.indptr, observed.size)  # The additional empty row is for an unknown user.
    top_columns = np.empty((rows.size, count), np.int64)

    def rank_user_block(user_start: int) -> None:
        """Fill the rows of `top_columns` for one block of users."""
        user_block = slice(user_start, user_start + _USER_BLOCK_SIZE)
        users = rows[user_block]
        user_factor = left[users][:, is_varying]
        user_factor /= np.abs(user_factor).max(axis=1, keepdims=True, initial=FLOAT64_MIN_DENOMINATOR)
        user_norms = _TOP_K_BOUND_MARGIN * np.linalg.norm(user_factor, axis=1)
        user_factor = user_factor.astype(np.float32)
        entry_bounds = np.column_stack([indptr[users], indptr[users + 1]])
        active_users = np.arange(users.size)
        top_scores = np.full((users.size, count), -np.inf, np.float32)
        top_items = np.full((users.size, count), -1)
        for item_start in range(0, item_order.size, _ITEM_BLOCK_SIZE):
            score_bounds = user_norms[active_users] * item_norms[item_order[item_start]]
            active_users = active_users[top_scores[active_users, 0] < score_bounds]
            if active_users.size == 0:
                break
            item_block = slice(item_start, item_start + _ITEM_BLOCK_SIZE)
            scores = user_factor[active_users] @ sorted_right[item_block].T
            _update_top_n_heaps(
                scores,
                item_order[item_block],
                active_users,
                entry_bounds,
                observed.cols,
                top_scores,
                top_items,
            )
        ranking = np.argsort(-top_scores, axis=1, kind="stable")
        top_columns[user_block] = np.take_along_axis(top_items, ranking, axis=1)

    with limit_blas_threads():
        map_in_threads(rank_user_block, range(0, rows.size, _USER_BLOCK_SIZE), rows.size * right.size)
    return top_columns


@kernel
def _update_top_n_heaps(
    scores: Array,
    items: Array,
    users: Array,
    entry_bounds: Array,
    observed_items: Array,
    top_scores: Array,
    top_items: Array,
) -> None:
    """Insert the unobserved `items` into each user's min-heap: a row of `top_scores` and `top_items`.

    ``scores[i, k]`` belongs to ``users[i]`` and ``items[k]``. A user's row of `entry_bounds` delimits a
    sorted range of `observed_items`.
    """
    heap_size = top_scores.shape[1]
    for i in range(users.size):
        user = users[i]
        heap_scores = top_scores[user]
        heap_items = top_items[user]
        user_scores = scores[i]
        min_score = top_scores[user, 0]
        for k in range(items.size):
            if user_scores[k] <= min_score:
                continue
            # Skip an observed item, found by binary search.
            low = entry_bounds[user, 0]
            high = entry_bounds[user, 1]
            while low < high:
                middle = (low + high) // 2
                if observed_items[middle] < items[k]:
                    low = middle + 1
                else:
                    high = middle
            if low < entry_bounds[user, 1] and observed_items[low] == items[k]:
                continue
            # Replace the root, and sift it down.
            node = 0
            while 2 * node + 1 < heap_size:
                child = 2 * node + 1
                if child + 1 < heap_size and heap_scores[child + 1] < heap_scores[child]:
                    child += 1
                if heap_scores[child] >= user_scores[k]:
                    break
                heap_scores[node] = heap_scores[child]
                heap_items[node] = heap_items[child]
                node = child
            heap_scores[node] = user_scores[k]
            heap_items[node] = items[k]
            min_score = heap_scores[0]
