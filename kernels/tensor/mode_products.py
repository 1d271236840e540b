"""Products of a dense tensor with one matrix per axis."""

from collections.abc import Sequence

from kernels.linalg.tall_matrices import multiply_tall
from kernels.runtime.array_types import Array


def apply_mode_products(tensor: Array, bases: list[Array]) -> Array:
    """Multiply each axis of `tensor` by its matrix in `bases`.

    Each product moves the first axis to the end, so the axes end in their original order. The result is a
    matrix in which all axes but the last are flattened.
    """
    for basis in bases:
        tensor = multiply_tall(tensor.reshape(len(basis), -1).T, basis)
    return tensor


def multiply_axes(tensor: Array, matrices: Sequence[Array]) -> Array:
    """Return `tensor` with the fibers along each axis multiplied by that axis's matrix, from the left."""
    product = apply_mode_products(tensor, [matrix.T for matrix in matrices])
    return product.reshape([len(matrix) for matrix in matrices])


def multiply_axis(tensor: Array, matrix: Array, axis: int) -> Array:
    """Return `tensor` with the fibers along `axis` multiplied by `matrix`, from the left."""
    return fold_axis(matrix @ unfold_axis(tensor, axis), tensor.shape, axis)


def unfold_axis(tensor: Array, axis: int) -> Array:
    """Return the matrix whose columns are the fibers along `axis`."""
    return tensor.swapaxes(0, axis).reshape(tensor.shape[axis], -1)


def fold_axis(matrix: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Invert `unfold_axis` for a tensor of `shape`, except that `matrix` gives the length of `axis`."""
    swapped_shape = list(shape)
    swapped_shape[axis] = shape[0]
    swapped_shape[0] = len(matrix)
    return matrix.reshape(swapped_shape).swapaxes(0, axis)
