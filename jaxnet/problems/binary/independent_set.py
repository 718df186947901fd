"""The maximum independent set problem."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from jaxnet.problems.binary.graph_problem import GraphProblem
from jaxnet.problems.binary.model import BinaryModel, build_incidence_matrix


class IndependentSet(GraphProblem):
    """Choose as many vertices as possible such that no edge joins two of them.

    A solution has a 1 for each chosen vertex, and its value is their number.

    Args:
        graph: A NetworkX graph, a collection of edges (u, v), or an adjacency matrix. Directions and weights are
            ignored.
        name: The name in results and plots.
    """

    def __init__(self, graph: object, *, name: str = "IndependentSet") -> None:
        super().__init__(graph, name=name)

    def __repr__(self) -> str:
        return f"IndependentSet({self._describe_graph()})"

    @property
    def maximize(self) -> bool:
        return True

    def repair(self, outputs: Float[np.ndarray, "restarts n"]) -> Int[np.ndarray, "restarts n"]:
        """Round the outputs, and remove the second vertex of each edge whose two vertices are chosen."""
        solutions = super().repair(outputs)
        for bits in solutions:
            bits[self.edges[bits[self.edges].all(1), 1]] = 0
        return solutions

    def _build_model(self) -> BinaryModel:
        model = BinaryModel.from_constraints(build_incidence_matrix(self.edges, self.n), np.ones(len(self.edges)))
        return dataclasses.replace(model, c=-np.ones(self.n))

    def _compute_values(self, solutions: Int[np.ndarray, "count n"]) -> Float[np.ndarray, " count"]:
        return np.where(self.model.find_violations(solutions).any(1), np.nan, solutions.sum(1))
