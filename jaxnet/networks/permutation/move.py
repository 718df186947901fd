"""The chaotic move network for tours of any size, and its 2-opt and 3-opt moves, which compile into one scalar loop.

A move removes the edge from city a to its successor, and connects a to a candidate neighbor b. It then removes an edge
of b, connects the free endpoint to a candidate neighbor c, removes an edge of c, and closes the tour.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar, UInt32

from jaxnet.backend.cpu_fusion import read_element, replace_row, run_index_loop
from jaxnet.core.arrays import AnyArray, get_namespace
from jaxnet.core.network import sample_uniform
from jaxnet.core.parameters import FRACTION, NON_NEGATIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import Linear
from jaxnet.energies.tours import require_tsp
from jaxnet.networks.permutation.refractory import MIN_GAIN, RefractoryNetwork
from jaxnet.problems.tsp.candidate_graph import CandidateGraph

_MAX_RANDOM_TOUR_CITIES = 2000  # with more cities, convergence from a random tour takes too long
City = UInt32[Array, ""]
Position = UInt32[Array, ""]
type MoveKind = UInt32[Array, ""] | np.uint32
type Visitor = Callable[[EdgeExchange, City, Scalar], EdgeExchange]  # maps (best move, city, gain) to the new best move

ONE = np.uint32(1)
TWO_OPT, DOUBLE_TWO_OPT, REVERSED_INSERTION, INSERTION = map(np.uint32, range(4))


class MoveState(NamedTuple):
    tour: UInt32[Array, "n ..."]
    positions: UInt32[Array, "n ..."]  # the inverse permutation of `tour`
    refractory: Float[AnyArray, "n ..."]  # ζ
    x: Float[AnyArray, "n ..."]


class MoveNetwork(RefractoryNetwork):
    """One chaotic neuron for each city, which applies a 2-opt move or moves a segment of any length when it fires.

        y_a = max over moves of (gain/T_a + ζ_b + ζ_c) + ζ_a + 1,    T_a = T·(spacing_a + stretch·d(a, next))
        if y_a > 0:  apply that move,  x_a = 1/(1 + exp(−y_a/ε)),  and subtract α·x_a from ζ_a, ζ_b and ζ_c

    x and the refractoriness ζ have shape (n,), and a step is one sweep over the cities a. A move connects a to b, and
    may then connect the free endpoint to c. It never reverses a segment of an asymmetric tour.

    This is jaxnet's variant of Hasegawa, Ikeguchi and Aihara, "Combination of chaotic neurodynamics with the 2-opt
    algorithm to solve traveling salesman problems" (1997).

    Args:
        temperature: T, relative to a city's spacing: its mean distance to its three nearest neighbors.
        alpha: The refractory increment α.
        k: The factor by which ζ decays after each sweep.
        eps: The width ε of the sigmoid.
        progress: The elapsed fraction of the run. From 0.9 on, T is 0.
        stretch: The weight in T_a of the length of the edge from a to its successor.
    """

    broadcasts: ClassVar[bool] = True

    # Fitted on generated problems. `python -m benchmarks.fit_moves` continues the search from these values.
    temperature: Parameter = parameter(Linear(1.5, 0.6), NON_NEGATIVE)
    k: Parameter = parameter(0.0, FRACTION)
    stretch: Parameter = parameter(0.1, NON_NEGATIVE)

    def prepare(self, problem: Problem | None) -> CandidateGraph:
        tsp = require_tsp(self, problem)
        return tsp.memoize("candidate_graph", lambda: CandidateGraph(tsp))

    def neuron_count(self, problem: Problem) -> int:
        return problem.n

    def default_steps(self, data: CandidateGraph) -> int:
        return int(self.steps or min(4 * data.n, 100))

    def init(self, key: PRNGKeyArray, data: CandidateGraph) -> MoveState:
        noise, sort_keys = (sample_uniform(key, (2, data.n)) + 1) / 2
        tour = jnp.argsort(sort_keys) if data.n <= _MAX_RANDOM_TOUR_CITIES else data.initial_tour
        return self.build_state(tour, noise, data)

    def build_state(self, permutation: AnyArray, noise: AnyArray, data: CandidateGraph) -> MoveState:
        xp = get_namespace(permutation, noise)
        tour = xp.asarray(permutation).astype(np.uint32)
        return MoveState(tour, xp.argsort(tour, -1).astype(np.uint32), -noise, 0 * noise)

    def reheat(self, random: np.random.Generator, tours: np.ndarray, data: CandidateGraph) -> tuple[Self, MoveState]:
        """Return this network at a random ½ to 2 times its temperature, and a state at each row of `tours`."""
        network = self._scale_temperature(2 ** random.uniform(-1, 1))
        return network, self.build_state(tours, random.random(tours.shape), data)

    def run_sweep(self, state: MoveState, data: CandidateGraph) -> MoveState:
        tour, temperature = Tour(state.tour, state.positions), self._get_temperature()
        if data.symmetric:  # a move removes only the edge to the successor, so the direction alternates between sweeps
            tour = Tour(tour.cities[::-1], np.uint32(data.n - 1) - tour.positions)

        def update_city(a: Array, carry: tuple[Tour, AnyArray, Array]) -> tuple[Tour, AnyArray, Array]:
            tour, refractory, x = carry
            edge_length = data.get_distance(a, tour.get_next(read_element(tour.positions, a)))
            T = temperature * (read_element(data.spacing, a) + self.stretch * edge_length)
            max_loss = jnp.maximum(T * (1 + read_element(refractory, a)), 0) - MIN_GAIN
            move = _find_best_exchange(tour, data, a, max_loss, lambda city: T * read_element(refractory, city))
            is_firing = move.b != a

            def fire_neuron(_: Array, neurons: tuple[Array, Array]) -> tuple[Array, Array]:
                (refractory, x), output = neurons, self._compute_output(move.score + max_loss, T)
                for city in (a, move.b, move.c):
                    refractory = replace_row(refractory, city, read_element(refractory, city) - self.alpha * output)
                return refractory, replace_row(x, a, output)

            # The loop has zero or one iteration. `lax.cond` would copy the arrays.
            refractory, x = lax.fori_loop(0 * ONE, is_firing.astype(jnp.uint32), fire_neuron, (refractory, x))
            return _apply_exchange(tour, a, move, is_firing, data.symmetric), refractory, x

        tour, refractory, x = run_index_loop(data.n, update_city, (tour, state.refractory, jnp.zeros_like(state.x)))
        return MoveState(tour.cities, tour.positions, self.k * refractory, x)


class Tour(NamedTuple):
    cities: UInt32[Array, "n ..."]
    positions: UInt32[Array, "n ..."]  # the inverse permutation of `cities`

    def get_next(self, position: Position) -> City:
        return read_element(self.cities, lax.select(position == len(self.cities) - 1, 0 * position, position + ONE))

    def get_previous(self, position: Position) -> City:
        return read_element(self.cities, lax.select(position == 0, np.uint32(len(self.cities) - 1), position - ONE))

    def count_edges(self, start: Position, end: Position) -> UInt32[Array, ""]:
        """Return the number of edges on the forward path from `start` to `end`, which is n if they are equal."""
        return lax.select(end > start, end - start, end + np.uint32(len(self.cities)) - start)


class EdgeExchange(NamedTuple):
    score: Scalar
    kind: MoveKind
    b: City
    c: City


def _find_best_exchange(
    tour: Tour, graph: CandidateGraph, a: City, max_loss: Scalar, get_bonus: Callable[[City], Scalar]
) -> EdgeExchange:
    """Return the move from `a` with the highest score, which is its gain plus the bonuses of b and c.

    The score must exceed −`max_loss` after each added edge. If no move qualifies, the result has b = `a`.
    """
    n, d, a_position = len(tour.cities), graph.get_distance, read_element(tour.positions, a)
    a_next = tour.get_next(a_position)

    def keep_best(best: EdgeExchange, is_valid: Array, score: Scalar, kind: MoveKind, b: City, c: City) -> EdgeExchange:
        is_better, move = is_valid & (score > best.score), (score, kind, b, c)
        return EdgeExchange(*(lax.select(is_better, new, old) for new, old in zip(move, best, strict=True)))

    def visit_candidates(city: City, gain: Scalar, best: EdgeExchange, visit: Visitor) -> EdgeExchange:
        """Apply `visit` to the candidate neighbors of `city`, nearest first, while the gain criterion holds."""

        def cond_fn(carry: tuple[Array, EdgeExchange]) -> Array:
            return read_element(graph.candidate_distances, city, carry[0]) < gain + max_loss

        def body_fn(carry: tuple[Array, EdgeExchange]) -> tuple[Array, EdgeExchange]:
            rank, best = carry
            neighbor, next_rank = read_element(graph.candidates, city, rank), rank + ONE
            score = gain - read_element(graph.candidate_distances, city, rank) + get_bonus(neighbor)
            return next_rank, visit(best, neighbor, score)

        return lax.while_loop(cond_fn, body_fn, (cast(Array, 0 * ONE), best))[1]

    def try_moves(best: EdgeExchange, b: City, gain: Scalar) -> EdgeExchange:
        """Score all moves that connect a to `b`. An offset is a number of edges after a."""
        b_position = read_element(tour.positions, b)
        b_offset = tour.count_edges(a_position, b_position)
        b_previous, b_next = tour.get_previous(b_position), tour.get_next(b_position)
        is_new_edge = (b_offset > 1) & (b_offset < n - graph.symmetric)

        def try_insertions(best: EdgeExchange, c: City, gain: Scalar) -> EdgeExchange:
            """Score the moves that insert the segment from `a_next` to `b_previous` beside `c`."""
            c_position = read_element(tour.positions, c)
            c_offset = tour.count_edges(a_position, c_position)
            c_previous, c_next = tour.get_previous(c_position), tour.get_next(c_position)
            is_after_b, score = c_offset > b_offset, gain + d(c_previous, c) - d(c_previous, a_next)
            best = keep_best(best, is_after_b, score, INSERTION, b, c)
            if not graph.symmetric:
                return best
            score = gain + d(c, c_next) - d(a_next, c_next)
            return keep_best(best, (c_offset > b_offset) & (c_offset < n), score, REVERSED_INSERTION, b, c)

        def try_double_two_opt(best: EdgeExchange, c: City, gain: Scalar) -> EdgeExchange:
            c_position = read_element(tour.positions, c)
            c_offset = tour.count_edges(a_position, c_position)
            c_neighbor = lax.select(c_offset < b_offset, tour.get_next(c_position), tour.get_previous(c_position))
            is_valid = ((c_offset > 1) & (c_offset < b_offset)) | (c_offset > b_offset + 2)
            return keep_best(best, is_valid, gain + d(c, c_neighbor) - d(a_next, c_neighbor), DOUBLE_TWO_OPT, b, c)

        gain = jnp.where(is_new_edge, gain, -jnp.inf)
        best = visit_candidates(b_previous, gain + d(b_previous, b), best, try_insertions)
        if not graph.symmetric:
            return best
        gain += d(b, b_next)
        best = keep_best(best, is_new_edge, gain - d(a_next, b_next) + get_bonus(b_next), TWO_OPT, b, b_next)
        return visit_candidates(b_next, gain, best, try_double_two_opt)

    return visit_candidates(a, d(a, a_next), EdgeExchange(-max_loss, TWO_OPT, a, a), try_moves)


def _apply_exchange(tour: Tour, a: City, move: EdgeExchange, is_enabled: Array, symmetric: bool) -> Tour:
    """Apply `move` from city `a` as one to three path reversals. Return `tour` unchanged unless `is_enabled`."""
    _, kind, b, c = move
    a_position, b_position, c_position = (read_element(tour.positions, city) for city in (a, b, c))
    a_next, b_previous = tour.get_next(a_position), tour.get_previous(b_position)
    last = lax.select(kind == INSERTION, tour.get_previous(c_position), c)
    is_insertion = kind >= REVERSED_INSERTION
    first_path = jnp.stack([a, a_next, lax.select(is_insertion, last, b)])
    second_path = lax.select(is_insertion, jnp.stack([a, last, b]), jnp.stack([tour.get_next(b_position), a_next, c]))
    paths = jnp.stack([first_path, second_path, jnp.stack([last, b_previous, a_next])])
    reversal_count = lax.select(is_enabled, ONE + (kind > TWO_OPT) + (kind == INSERTION), 0 * ONE)

    def apply_reversal(i: Array, tour: Tour) -> Tour:
        outside, first, end = (read_element(paths, i, np.uint32(j)) for j in range(3))
        return _reverse_path(tour, outside, first, end, symmetric)

    return lax.fori_loop(0 * ONE, reversal_count, apply_reversal, tour)


def _reverse_path(tour: Tour, outside: City, first: City, last: City, symmetric: bool) -> Tour:
    """Reverse the path from `first`, which is adjacent to `outside`, to `last`."""
    n = np.uint32(len(tour.cities))
    is_forward = tour.get_next(read_element(tour.positions, outside)) == first
    left = read_element(tour.positions, lax.select(is_forward, first, last))
    right = read_element(tour.positions, lax.select(is_forward, last, first))
    length = lax.select(left == right, ONE, tour.count_edges(left, right) + ONE)
    if symmetric:  # reversing the complement is equivalent, so reverse the shorter path
        is_long = 2 * length > n
        left, right = lax.select(is_long, right + ONE, left), lax.select(is_long, left + n - ONE, right)
        length = lax.select(is_long, n - length, length)

    def wrap(position: Position) -> Position:
        return lax.select(position >= n, position - n, position)

    def swap_cities(i: Array, carry: tuple[Tour, City, City]) -> tuple[Tour, City, City]:
        (cities, positions), x, y = carry
        p, q = wrap(left + i), wrap(wrap(right) + n - i)
        tour = Tour(replace_row(replace_row(cities, p, y), q, x), replace_row(replace_row(positions, y, p), x, q))
        # The next pair is read after the writes. Reading before them would make XLA copy the tour.
        return tour, read_element(tour.cities, wrap(p + ONE)), read_element(tour.cities, wrap(q + n - ONE))

    carry = tour, read_element(tour.cities, wrap(left)), read_element(tour.cities, wrap(right))
    return lax.fori_loop(0 * ONE, length // 2, swap_cities, carry)[0]
