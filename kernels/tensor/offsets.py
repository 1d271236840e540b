"""The arithmetic of offset reduction on tensor models."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from kernels.runtime.array_types import Array
from kernels.solver.offsets import OffsetOperations, RankOneTerm
from kernels.tensor.cp import CP
from kernels.tensor.dense_model import DenseTensor
from kernels.tensor.mode_products import multiply_axes, multiply_axis, unfold_axis
from kernels.tensor.train_model import TensorTrain
from kernels.tensor.tucker_model import Tucker


def _add_term_to_dense(model: DenseTensor, term: RankOneTerm, tolerance: float) -> DenseTensor:
    """Return ``model + term``."""
    return type(model)(model.values + reduce(np.multiply.outer, term))


def _round_train_accurately(train: TensorTrain, ranks: Sequence[int]) -> TensorTrain:
    """Apply TT rounding by QR and SVD. Unlike a Gram matrix, they resolve terms below 1e-8 of the norm."""
    cores = list(train.cores)
    for axis in range(len(cores) - 1, 0, -1):
        basis, triangle = np.linalg.qr(cores[axis].reshape(len(cores[axis]), -1).T)
        cores[axis] = basis.T.reshape(-1, *cores[axis].shape[1:])
        cores[axis - 1] = cores[axis - 1] @ triangle.T
    for axis in range(len(cores) - 1):
        u, s, vt = np.linalg.svd(cores[axis].reshape(-1, cores[axis].shape[2]), full_matrices=False)
        rank = ranks[axis + 1]
        cores[axis] = np.ascontiguousarray(u[:, :rank]).reshape(*cores[axis].shape[:2], -1)
        cores[axis + 1] = np.tensordot(s[:rank, None] * vt[:rank], cores[axis + 1], 1)
    return type(train)(tuple(cores))


def _add_term_to_train(model: TensorTrain, term: RankOneTerm, tolerance: float) -> TensorTrain:
    """Return ``model + term``, rounded to the ranks of `model`."""
    term_train = TensorTrain(tuple(vector[None, :, None] for vector in term))
    return _round_train_accurately(term_train.add_train(model), model.ranks)


def _find_leading_train_term(model: TensorTrain) -> RankOneTerm:
    """Return `model` rounded to rank 1."""
    return tuple(core.ravel() for core in _round_train_accurately(model, [1] * len(model.ranks)).cores)


def _find_largest_component(model: CP) -> int:
    """Return the index of the component with the largest product of mean magnitudes."""
    return int(np.prod([np.abs(factor).mean(axis=0) for factor in model.factors], axis=0).argmax())


def _find_leading_cp_term(model: CP) -> RankOneTerm:
    """Return the largest component of `model`."""
    component = _find_largest_component(model)
    return tuple(factor[:, component] for factor in model.factors)


def _add_term_to_cp(model: CP, term: RankOneTerm, tolerance: float) -> CP:
    """Return `model` with its largest component replaced by a rank-one approximation of it plus `term`."""
    pair = CP(tuple(map(np.column_stack, zip(term, _find_leading_cp_term(model), strict=True))))
    inner_cores = (np.einsum("ir,rs->ris", factor, np.eye(2)) for factor in pair.factors[1:-1])
    train = TensorTrain((pair.factors[0][None], *inner_cores, pair.factors[-1].T[..., None]))
    component = _find_largest_component(model)
    factors: list[Array] = [factor.copy() for factor in model.factors]
    for factor, vector in zip(factors, _balance_term(_find_leading_train_term(train)), strict=True):
        factor[:, component] = vector
    return type(model)(tuple(factors))


def _balance_term(term: RankOneTerm) -> RankOneTerm:
    """Return the same term with vectors of equal maximum magnitude."""
    magnitudes = np.array([np.abs(vector).max() for vector in term])
    if not magnitudes.all():
        return term
    scales = np.exp(np.log(magnitudes).mean()) / magnitudes
    scales[0] = 1 / scales[1:].prod()  # This keeps the product exact to rounding error.
    return tuple(vector * scale for vector, scale in zip(term, scales, strict=True))


def _truncate_tucker(model: Tucker, ranks: Sequence[int]) -> Tucker:
    """Return the higher-order SVD of `model`, truncated to `ranks`, by QR and SVD."""
    bases, triangles = zip(*map(np.linalg.qr, model.factors), strict=True)
    core = multiply_axes(model.core, triangles)
    factors = []
    for axis, (basis, rank) in enumerate(zip(bases, ranks, strict=True)):
        rotation = np.linalg.svd(unfold_axis(core, axis), full_matrices=False).U[:, :rank]
        core = multiply_axis(core, rotation.T, axis)
        factors.append(basis @ rotation)
    return type(model)(np.ascontiguousarray(core), tuple(factors))


def _add_term_to_tucker(model: Tucker, term: RankOneTerm, tolerance: float) -> Tucker:
    """Return ``model + term``, truncated to the ranks of `model`."""
    core = np.pad(model.core, (1, 0))
    core.flat[0] = 1
    factors = tuple(map(np.column_stack, zip(term, model.factors, strict=True)))
    return _truncate_tucker(type(model)(core, factors), model.ranks)


def _find_leading_tucker_term(model: Tucker) -> RankOneTerm:
    """Return `model` truncated to rank 1."""
    leading = _truncate_tucker(model, [1] * len(model.ranks))
    return (leading.core.item() * leading.factors[0][:, 0], *(factor[:, 0] for factor in leading.factors[1:]))


DENSE_TENSOR_OFFSETS = OffsetOperations(DenseTensor, _add_term_to_dense)
# The nuclear norm shrinks missing entries toward zero, so `halrtc` retains no offset. Its minimum ratio is
# empirical, and above that of photographs.
HALRTC_OFFSETS = OffsetOperations(DenseTensor, _add_term_to_dense, min_ratio=8, retained_ratio=0)
TRAIN_OFFSETS = OffsetOperations(TensorTrain, _add_term_to_train, _find_leading_train_term)
# An offset worsens the conditioning of L-BFGS, so `tt_wopt` retains less of it. Empirical.
TT_WOPT_OFFSETS = TRAIN_OFFSETS._replace(min_ratio=6, retained_ratio=3)
CP_OFFSETS = OffsetOperations(CP, _add_term_to_cp, _find_leading_cp_term)
TUCKER_OFFSETS = OffsetOperations(Tucker, _add_term_to_tucker, _find_leading_tucker_term)
