"""Minimal Sudokus with a unique solution, selected for the backtracking that they require of an exact solver.

A candidate is a digit in a cell, and has the index of its bit in `build_sudoku`. A set of candidates is a bit mask.
"""

import functools
import operator
from collections.abc import Iterable, Iterator

import numpy as np

from benchmarks.problems.binary_programs import build_sudoku

_ALL_CANDIDATES = 2**729 - 1
# Each group is a set of nine candidates, of which a solution has exactly one.
_GROUPS = [sum(1 << int(i) for i in row) for row in build_sudoku(np.zeros(81, int))["A_eq"].indices.reshape(-1, 9)]
_CONFLICTS = [functools.reduce(operator.or_, (group for group in _GROUPS if group >> i & 1)) for i in range(729)]


def generate_sudoku(seed: int, mutation_count: int = 100) -> np.ndarray:
    """Return the 81 clues of a minimal Sudoku, after `mutation_count` steps of hill climbing on its dead end count."""
    rng = np.random.default_rng(seed)
    boxes = np.arange(81).reshape(3, 3, 3, 3)[range(3), :, range(3)].reshape(3, 9)  # on the diagonal, so independent
    digits = np.array([rng.permutation(9) for _ in boxes])
    solution = next(filter(None, _search_leaves((9 * boxes + digits).ravel().tolist())))
    clues = _remove_redundant_clues(rng.permutation(solution).tolist())
    for _ in range(mutation_count):
        clues = max(_mutate_clues(clues, rng), clues, key=_count_dead_ends)
    cells, digit_indices = np.divmod(clues, 9)
    return np.bincount(cells, digit_indices + 1, 81).astype(int)


def _mutate_clues(clues: list[int], rng: np.random.Generator) -> list[int]:
    """Return a minimal Sudoku whose solution violates one of `clues`, and which retains most of the others."""
    removed, *retained = rng.permutation(clues).tolist()
    solution = next(filter(None, _search_leaves(retained, _ALL_CANDIDATES ^ (1 << removed))))
    return _remove_redundant_clues(rng.permutation(solution[len(retained) :]).tolist() + retained)


def _remove_redundant_clues(solution: list[int]) -> list[int]:
    """Remove in order each candidate of `solution` without which the rest still determine it."""
    clues = solution
    for clue in solution:
        other_clues = [other for other in clues if other != clue]
        if not any(_search_leaves(other_clues, _ALL_CANDIDATES ^ (1 << clue))):
            clues = other_clues
    return clues


def _count_dead_ends(clues: Iterable[int]) -> int:
    return sum(leaf is None for leaf in _search_leaves(clues))


def _search_leaves(clues: Iterable[int], candidates: int = _ALL_CANDIDATES) -> Iterator[tuple[int, ...] | None]:
    """Yield each solution that consists of `clues` and `candidates`, and None for each dead end of the search.

    This is Knuth's Algorithm X, which branches on the group with the minimum candidate count.
    """

    def search_subtree(chosen: tuple[int, ...], candidates: int, groups: list[int]) -> Iterator[tuple[int, ...] | None]:
        if not groups:
            yield chosen
            return
        if not (options := min(map(candidates.__and__, groups), key=int.bit_count)):
            yield None
        while options:
            index = options.bit_length() - 1
            options ^= (bit := 1 << index)
            open_groups = [group for group in groups if not group & bit]
            yield from search_subtree((*chosen, index), candidates & ~_CONFLICTS[index], open_groups)

    clues = tuple(clues)
    clue_mask = sum(1 << clue for clue in clues)
    for clue in clues:
        candidates &= ~_CONFLICTS[clue]
    return search_subtree(clues, candidates, [group for group in _GROUPS if not group & clue_mask])
