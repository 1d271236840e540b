"""An explicit vector type for Numba, for the loops whose values LLVM does not keep in registers by itself.

The functions emit portable LLVM IR: a vector wider than the processor's registers is split. A vector's width
must be known at compile time, so it is passed as the length of a tuple (see `make_constant`). Offsets count
elements from the start of a contiguous array. Nothing checks them, not even ``NUMBA_BOUNDSCHECK``.

In each ``@intrinsic``, the parameters are Numba types, and the `values` of its ``codegen`` are LLVM values.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core.cgutils import create_struct_proxy
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import DTypeLike

from kernels.runtime.array_types import Array
from kernels.runtime.jit import HELPER_OPTIONS

type Constant = tuple[int, ...]

_INT32 = ir.IntType(32)
_SIMD_ALIGNMENT_BYTES = 64  # The size of a cache line.


def make_constant(value: int) -> Constant:
    """Return a tuple of length `value`, which a kernel can read at compile time with ``len``."""
    return (0,) * value


def _is_avx512_enabled() -> bool:
    """Return whether Numba compiles for the host processor, and may use AVX-512 on it."""
    if config.CPU_NAME is not None or not config.ENABLE_AVX:
        return False
    try:
        return binding.get_host_cpu_features().get("avx512f", False)
    except RuntimeError:  # LLVM cannot detect the features on this platform.
        return False


LANES = 16  # The float32 values in a cache line.
FULL_VECTOR = make_constant(LANES)
HALF_VECTOR = make_constant(LANES // 2)
QUAD_VECTOR = make_constant(4)
# Two registers of float32. Code that never adds across lanes has bit-identical results at either width.
WIDE_VECTOR = make_constant(2 * LANES if _is_avx512_enabled() else LANES)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return zeros that start at a cache line boundary, so that no vector load spans two lines."""
    byte_count = prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _SIMD_ALIGNMENT_BYTES, np.uint8)
    address = buffer.__array_interface__["data"][0]
    offset = -address % _SIMD_ALIGNMENT_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def pad_columns(matrix: Array, lanes: int, dtype: DTypeLike = np.float64) -> Array:
    """Return an aligned copy of `matrix`, with zero columns appended up to a multiple of `lanes`."""
    row_count, column_count = matrix.shape
    vector_count = (column_count + lanes - 1) // lanes
    padded = allocate_aligned((row_count, vector_count * lanes), dtype)
    padded[:, :column_count] = matrix
    return padded


class Vector(types.Type):
    """The Numba type of `width` floats that are stored in one LLVM value."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(name=f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.width))


def emit_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Emit the address of the element at `offset`."""
    array_fields = create_struct_proxy(array_type)(context, builder, value=array)
    return builder.gep(array_fields.data, [offset])


def _emit_shuffle(builder: Any, left: Any, right: Any, lane_indices: Iterable[int]) -> Any:
    """Emit the vector of the lanes at `lane_indices` in the concatenation of `left` and `right`."""
    indices = list(lane_indices)
    mask = ir.Constant(ir.VectorType(_INT32, len(indices)), indices)
    return builder.shuffle_vector(left, right, mask)


def _emit_halves(builder: Any, vector: Any) -> tuple[Any, Any]:
    """Emit the lower and the upper half of `vector`."""
    width = vector.type.count
    lower = _emit_shuffle(builder, vector, vector, range(width // 2))
    upper = _emit_shuffle(builder, vector, vector, range(width // 2, width))
    return lower, upper


def emit_splat(builder: Any, scalar: Any, width: int) -> Any:
    """Emit a vector with `scalar` in every lane."""
    zeros = ir.Constant(ir.VectorType(scalar.type, width), None)
    vector = builder.insert_element(zeros, scalar, _INT32(0))
    return _emit_shuffle(builder, vector, vector, [0] * width)


def _emit_llvm_call(builder: Any, name: str, return_type: Any, arguments: Sequence[Any]) -> Any:
    """Emit a call of the LLVM intrinsic `name`, and its declaration if the module has none."""
    function = builder.module.globals.get(name)
    if function is None:
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = ir.Function(builder.module, function_type, name)
    return builder.call(function, arguments)


def emit_call(builder: Any, name: str, *vectors: Any) -> Any:
    """Emit a call of the lanewise LLVM intrinsic `name`."""
    vector_type = vectors[0].type
    bit_width = 32 if isinstance(vector_type.element, ir.FloatType) else 64
    return _emit_llvm_call(builder, f"llvm.{name}.v{vector_type.count}f{bit_width}", vector_type, vectors)


def _emit_tile(builder: Any, rows: Sequence[Any]) -> Any:
    """Emit a tuple of the vectors `rows`."""
    tile = ir.Constant(ir.ArrayType(rows[0].type, len(rows)), ir.Undefined)
    for k, row in enumerate(rows):
        tile = builder.insert_value(tile, row, k)
    return tile


def _emit_tile_rows(builder: Any, tile: Any) -> list[Any]:
    """Emit each vector of the tuple `tile`."""
    return [builder.extract_value(tile, k) for k in range(tile.type.count)]


@intrinsic
def load(typing_context: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Read ``len(lanes)`` consecutive elements."""
    vector = Vector(array.dtype, len(lanes))

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = emit_element_pointer(context, builder, array, values[0], values[1])
        pointer = builder.bitcast(address, context.get_value_type(vector).as_pointer())
        return builder.load(pointer, align=array.dtype.bitwidth // 8)

    return vector(array, types.intp, lanes), codegen


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector to consecutive elements."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array_value, offset_value, vector_value = values
        address = emit_element_pointer(context, builder, array, array_value, offset_value)
        pointer = builder.bitcast(address, vector_value.type.as_pointer())
        builder.store(vector_value, pointer, align=array.dtype.bitwidth // 8)

    return types.none(array, types.intp, Vector(array.dtype, vector.width)), codegen


@intrinsic
def load_scalar(typing_context: Any, array: Any, offset: Any) -> Any:
    """Read one element, without the negative-index check of ``array[offset]``."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(emit_element_pointer(context, builder, array, *values))

    return array.dtype(array, types.intp), codegen


@intrinsic
def splat(typing_context: Any, scalar: Any, array: Any, lanes: Any) -> Any:
    """Return ``len(lanes)`` copies of `scalar`, with the dtype of `array`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_splat(builder, values[0], len(lanes))

    return Vector(array.dtype, len(lanes))(array.dtype, array, lanes), codegen


@intrinsic
def fma(typing_context: Any, scalar: Any, vector: Any, addend: Any) -> Any:
    """Return ``scalar * vector + addend``."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalar_value, vector_value, addend_value = values
        multiplier = emit_splat(builder, scalar_value, vector.width)
        return emit_call(builder, "fmuladd", multiplier, vector_value, addend_value)

    return vector(vector.dtype, vector, vector), codegen


@intrinsic
def make_tile(typing_context: Any, vector: Any, rows: Any) -> Any:
    """Return a tile: a tuple of ``len(rows)`` vectors, here all equal to `vector`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_tile(builder, [values[0]] * len(rows))

    return types.UniTuple(vector, len(rows))(vector, rows), codegen


@intrinsic
def add_outer(typing_context: Any, tile: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Return `tile` with ``array[offset + k] * vector`` added to each row k."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tile_value, array_value, offset_value, vector_value = values
        address = emit_element_pointer(context, builder, array, array_value, offset_value)
        updated_rows = []
        for k, row in enumerate(_emit_tile_rows(builder, tile_value)):
            scalar = builder.load(builder.gep(address, [_INT32(k)]))
            multiplier = emit_splat(builder, scalar, vector.width)
            updated_rows.append(emit_call(builder, "fmuladd", multiplier, vector_value, row))
        return _emit_tile(builder, updated_rows)

    return tile(tile, array, types.intp, vector), codegen


@intrinsic
def add_scaled_to_tile(typing_context: Any, tile: Any, scalar: Any, array: Any, offset: Any) -> Any:
    """Return `tile`, treated as one flat vector, plus `scalar` times the elements that start at `offset`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tile_value, scalar_value, array_value, offset_value = values
        rows = _emit_tile_rows(builder, tile_value)
        multiplier = emit_splat(builder, scalar_value, tile.dtype.width)
        address = emit_element_pointer(context, builder, array, array_value, offset_value)
        pointer = builder.bitcast(address, multiplier.type.as_pointer())
        updated_rows = []
        for k, row in enumerate(rows):
            vector = builder.load(builder.gep(pointer, [_INT32(k)]), align=array.dtype.bitwidth // 8)
            updated_rows.append(emit_call(builder, "fmuladd", multiplier, vector, row))
        return _emit_tile(builder, updated_rows)

    return tile(tile, array.dtype, array, types.intp), codegen


@intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start to fetch the cache line that contains the element at `offset`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = emit_element_pointer(context, builder, array, *values)
        pointer = builder.bitcast(address, ir.IntType(8).as_pointer())
        read_access = _INT32(0)
        max_locality = _INT32(3)
        data_cache = _INT32(1)
        arguments = [pointer, read_access, max_locality, data_cache]
        _emit_llvm_call(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    return types.none(array, types.intp), codegen


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes, in a fixed order. The width must be a power of two."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        partial_sums = values[0]
        while partial_sums.type.count > 1:
            partial_sums = builder.fadd(*_emit_halves(builder, partial_sums), flags=["contract"])
        return builder.extract_element(partial_sums, _INT32(0))

    return vector.dtype(vector), codegen


@intrinsic
def sum_lanes_of_four(typing_context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return the lane sums of four vectors as one vector, at half the cost of four calls of `sum_lanes`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def add_shuffles(left: Any, right: Any, first_lanes: list[int], second_lanes: list[int]) -> Any:
            first_term = _emit_shuffle(builder, left, right, first_lanes)
            second_term = _emit_shuffle(builder, left, right, second_lanes)
            return builder.fadd(first_term, second_term)

        partial_sums = values
        while partial_sums[0].type.count > 4:
            partial_sums = [builder.fadd(*_emit_halves(builder, vector)) for vector in partial_sums]
        # Reduce each vector to two lanes, interleaved as (a, b, a, b) and (c, d, c, d), and then to one.
        sums_ab = add_shuffles(partial_sums[0], partial_sums[1], [0, 4, 1, 5], [2, 6, 3, 7])
        sums_cd = add_shuffles(partial_sums[2], partial_sums[3], [0, 4, 1, 5], [2, 6, 3, 7])
        return add_shuffles(sums_ab, sums_cd, [0, 1, 4, 5], [2, 3, 6, 7])

    return Vector(a.dtype, 4)(a, a, a, a), codegen


def _define_lanewise(binary_operator: Callable[..., Any], instruction: str) -> None:
    """Implement `binary_operator` for two vectors of the same type with the LLVM `instruction`."""

    @intrinsic
    def apply_lanewise(typing_context: Any, left: Any, right: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(*values, flags=["contract"])

        return left(left, left), codegen

    # Numba requires the same signature as the lambda's, which cannot have annotations.
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        if isinstance(left, Vector) and left == right:
            return lambda left, right: apply_lanewise(left, right)
        return None

    overload(binary_operator, jit_options=HELPER_OPTIONS)(select_implementation)


_define_lanewise(operator.add, "fadd")
_define_lanewise(operator.sub, "fsub")
_define_lanewise(operator.mul, "fmul")
_define_lanewise(operator.truediv, "fdiv")
