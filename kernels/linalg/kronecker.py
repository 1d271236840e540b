"""Row-wise Kronecker products."""

from kernels.runtime.array_types import Array
from kernels.runtime.parallel import parallel_kernel
from kernels.runtime.simd import QUAD_VECTOR, load, load_scalar, splat, store


@parallel_kernel
def compute_kronecker_rows(
    start: int, stop: int, left: Array, rows: Array, right: Array, cols: Array, p: int, q: int, out: Array
) -> None:
    """Set row k of `out` to the Kronecker product of ``left[rows[k], :p]`` and ``right[cols[k], :q]``.

    The rows of `right` must be zero-padded to a multiple of the length of `QUAD_VECTOR`.
    """
    width = out.shape[1]
    lane_count = len(QUAD_VECTOR)
    for k in range(start, stop):
        left_offset = load_scalar(rows, k) * left.shape[1]
        right_offset = load_scalar(cols, k) * right.shape[1]
        out_row = out[k]
        for i in range(p):
            left_value = load_scalar(left, left_offset + i)
            for j in range(0, q, lane_count):
                if i * q + j + lane_count <= width:
                    # The padding spills into the segment of i + 1, which is written afterward.
                    product = splat(left_value, out, QUAD_VECTOR) * load(right, right_offset + j, QUAD_VECTOR)
                    store(out_row, i * q + j, product)
                else:
                    for column in range(j, q):
                        out_row[i * q + column] = left_value * load_scalar(right, right_offset + column)
