"""A batch of structured programs in NumPy and float64: ½xᵀQx + qᵀx + Σ h(Kx − c), with the equalities as blocks."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import cast

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from jaxnet.core.arrays import AnyArray
from jaxnet.problems.convex import constraints, terms
from jaxnet.problems.convex.embedding import VariableSpace, embed
from jaxnet.problems.convex.program import ConvexProgram
from jaxnet.solving.convex import blocks
from jaxnet.solving.convex.blocks import Grouped, HostBlock
from jaxnet.solving.convex.linalg import EPSILON, Columns, Indices, RowMap, Rows


@dataclasses.dataclass(frozen=True)
class HostProgram:
    """A batch of programs with their original, unscaled data. Constant terms are omitted."""

    space: VariableSpace
    quadratic: RowMap | None
    linear: Columns
    blocks: tuple[HostBlock, ...]  # the least-squares terms, the norms, the inequalities, and then the equalities
    equality_rounding: float = EPSILON  # the machine epsilon of the precision in which the equalities were given
    quadratic_terms: tuple[np.ndarray, ...] = ()  # the matrices P as they were given

    @property
    def batch_size(self) -> int:
        return len(self.linear)

    @functools.cached_property
    def row_slices(self) -> list[slice]:
        ends = np.cumsum([len(block.map.indices) for block in self.blocks], dtype=int).tolist()
        return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))

    @functools.cached_property
    def offsets(self) -> Rows:
        return self.map_blocks(lambda block: block.offset)

    @functools.cached_property
    def matrix(self) -> Float[np.ndarray, "batch rows size"]:
        """The matrices K of all blocks, stacked into one real matrix."""
        empty = np.zeros((self.batch_size, 0, self.space.size))
        return np.concatenate([empty, *(block.map.to_dense(self.batch_size) for block in self.blocks)], 1)

    @property
    def square_curvatures(self) -> Rows:
        """The second derivative 2·weight in the rows of least-squares terms, and 0 in all others."""
        return self.map_blocks(lambda block: 2 * block.weight if isinstance(block, blocks.Squares) else 0)

    def select(self, indices: Indices) -> HostProgram:
        return dataclasses.replace(
            self,
            quadratic=self.quadratic and self.quadratic.select(indices),
            quadratic_terms=tuple(matrix[indices] for matrix in self.quadratic_terms),
            linear=self.linear[indices],
            blocks=tuple(block.select(indices) for block in self.blocks),
        )

    def drop_objective(self, block_type: type[HostBlock] = HostBlock) -> HostProgram:
        """Return the feasibility problem of the constraints of type `block_type`."""
        constraints = tuple(block for block in self.blocks if block.is_constraint and isinstance(block, block_type))
        return dataclasses.replace(self, quadratic=None, linear=0 * self.linear, blocks=constraints)

    def homogenize(self) -> HostProgram:
        """Return the program whose feasible points are the recession directions, and whose objective is their slope."""
        recession = [block.homogenize() for block in self.blocks]
        recession += [] if self.quadratic is None else [blocks.Equality(self.quadratic, 0 * self.linear[:, None])]
        return HostProgram(self.space, None, self.linear, tuple(recession))

    def split(self, rows: Rows) -> list[Grouped]:
        """Return a view of `rows` for each block, reshaped into its groups."""
        pairs = zip(self.blocks, self.row_slices, strict=True)
        return [rows[:, row_slice].reshape(block.offset.shape) for block, row_slice in pairs]

    def map_blocks(self, function: Callable[..., np.ndarray | float], *arguments: Rows) -> Rows:
        """Call `function(block, *its rows of the arguments)`, and broadcast each result to the block's rows."""
        result = np.empty((self.batch_size, self.row_slices[-1].stop if self.blocks else 0))
        for block, target, *grouped in zip(self.blocks, *map(self.split, (result, *arguments)), strict=True):
            target[...] = function(block, *grouped)
        return result

    def get_residuals(self, x: Columns) -> Rows:
        """Return u = Kx − c."""
        return self.map_blocks(lambda block: block.map.apply(x).reshape(block.offset.shape) - block.offset)

    def apply_magnitudes(self, x: Columns) -> Rows:
        """Return |K|·|x|, which bounds the rounding error of Kx. The other `*_magnitudes` methods are analogous."""
        return self.map_blocks(lambda block: block.map.apply_magnitudes(x).reshape(block.offset.shape))

    def apply_adjoint(self, y: Rows) -> Columns:
        pairs = zip(self.blocks, self.row_slices, strict=True)
        return sum((block.map.apply_adjoint(y[:, rows]) for block, rows in pairs), 0 * self.linear)

    def apply_adjoint_magnitudes(self, y: Rows) -> Columns:
        pairs = zip(self.blocks, self.row_slices, strict=True)
        return sum((block.map.apply_adjoint_magnitudes(y[:, rows]) for block, rows in pairs), 0 * self.linear)

    def apply_quadratic(self, x: Columns) -> Columns:
        return 0 * x if self.quadratic is None else self.quadratic.apply(x)

    def apply_quadratic_magnitudes(self, x: Columns) -> Columns:
        return 0 * x if self.quadratic is None else self.quadratic.apply_magnitudes(x)


def add_batch_axis(program: ConvexProgram) -> ConvexProgram:
    """Return the program with a batch axis of length 1 on each array."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None] if eqx.is_array(leaf) else leaf, program)


def build_equalities(programs: ConvexProgram, batch_size: int) -> HostProgram:
    """Return the feasibility problem of the equalities. Each array of `programs` has a leading batch axis."""
    space, equalities = programs.space, []
    for matrix, offset, part_count in ((programs.A, programs.b, 2), (programs.real_A, programs.real_b, 1)):
        if matrix is not None and offset is not None:
            indices = np.arange(min(part_count, space.count_parts(matrix, offset)) * matrix.shape[1])
            rows = np.asarray(embed(offset))[:, None, indices]
            equalities.append(blocks.Equality(RowMap(space, np.asarray(matrix), indices), rows))
    return HostProgram(space, None, np.zeros((batch_size, space.size)), tuple(equalities), programs.equality_epsilon)


def build_host_program(programs: ConvexProgram, batch_size: int) -> HostProgram:
    """Convert structured `programs`, whose arrays have a leading batch axis, to a `HostProgram`."""
    base, space, objective = build_equalities(programs, batch_size), programs.space, terms.as_weighted_sum(programs.f)
    hessian, linear, matrices, squares, norms = None, base.linear, [], [], []
    for term, term_weight in zip(objective.terms, objective.weights, strict=True):
        weight = np.broadcast_to(term_weight, batch_size)[:, None, None]
        if isinstance(term, terms.Quadratic):
            summand = np.conjugate(term.P.mT, order="C")
            summand += term.P
            summand *= weight
            hessian = summand if hessian is None else hessian + summand
            matrices.append(np.asarray(term.P))
        elif isinstance(term, terms.Linear):
            linear = linear + weight[:, 0] * space.embed(term.q)
        elif isinstance(term, terms.LeastSquares):
            squares.append(_build_block(term, weight, space))
        elif isinstance(term, terms.Norm):
            norms.append(_build_block(term, weight, space))
    constraint_terms = cast("Sequence[constraints.Constraint]", programs.inequalities)
    inequalities = [_build_block(constraint, np.ones(()), space) for constraint in constraint_terms]
    quadratic = None if hessian is None else RowMap(space, hessian, space.embedded_indices)
    all_blocks = (*squares, *norms, *inequalities, *base.blocks)
    return HostProgram(space, quadratic, linear, all_blocks, programs.equality_epsilon, tuple(matrices))


def _build_block(term: terms.AffineComposition, weight: np.ndarray, space: VariableSpace) -> HostBlock:
    """Convert `term` to a block with the rows of `term.embed_affine_map`, in order. A constraint ignores `weight`."""
    matrix, batch_size = None if term.K is None else np.asarray(term.K), len(term.c)
    row_count, part_count = space.n if matrix is None else matrix.shape[1], space.count_parts(matrix, term.c)

    def broadcast_rows(values: AnyArray) -> np.ndarray:
        return np.broadcast_to(values.reshape(batch_size, -1), (batch_size, row_count))

    offset, indices = broadcast_rows(term.c), np.arange(part_count * row_count)
    if isinstance(term, constraints.Cone):
        tail = np.broadcast_to(np.eye(space.n), (batch_size, space.n, space.n)) if matrix is None else matrix
        matrix = np.concatenate([term.a.conj()[:, None], tail], 1)
        offset, indices = np.column_stack([-term.offset, offset]), np.append(0, 1 + indices + indices // row_count)
    elif isinstance(term, constraints.Box) and term.part != "both":
        indices = np.arange(row_count) + row_count * (term.part == "imaginary")
    row_map, rows = RowMap(space, matrix, indices), np.asarray(embed(offset))[:, indices]
    grouped = rows.reshape(batch_size, -1, row_count if term.is_separable else 1)
    match term:
        case terms.LeastSquares():
            return blocks.Squares(row_map, rows[:, None], weight)
        case terms.MaxNorm():
            return blocks.NormMax(row_map, grouped, weight, row_count)
        case terms.L1() | terms.L2():
            return blocks.NormSum(row_map, grouped, weight)
        case constraints.Disc() | constraints.Ball():
            return blocks.NormBound(row_map, grouped, broadcast_rows(term.radius)[:, None, : grouped.shape[2]])
        case constraints.Box():
            low, high = (broadcast_rows(bound)[:, None, indices % row_count] for bound in (term.low, term.high))
            return blocks.Interval(row_map, rows[:, None], low, high)
        case constraints.Cone():
            return blocks.SecondOrderCone(row_map, grouped)
    raise TypeError(f"{type(term).__name__} is not a term or constraint from `jn.convex`.")
