"""Edge assembly crossover of two tours, as one scalar loop on the device.

City c has the two *ports* 2c and 2c + 1, and a tour's `links` map each port to the port at the other end of its edge.
An edge of an asymmetric tour leads from an even port to an odd one.

An *AB-cycle* alternates between edges of the two parents. Replacing its edges of the first parent by those of the
second leaves one or more subtours, which are then merged. After Nagata and Kobayashi, "A powerful genetic algorithm
using edge assembly crossover for the traveling salesman problem" (2013).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Scalar, UInt32

from jaxnet.backend.cpu_fusion import fuse_loop, read_element, replace_row
from jaxnet.core.arrays import AnyArray
from jaxnet.networks.permutation.refractory import MIN_GAIN
from jaxnet.problems.tsp.candidate_graph import CandidateGraph

type Links = UInt32[Array, " ports"]
type Port = UInt32[Array, ""]
type EdgeCounts = Int[AnyArray, "n buckets"]  # entry [a, b % buckets] counts the population's edges from a to b

_MAX_CHILD_COUNT = 30  # of one pair of parents
_MIN_ENTROPY_LOSS = 1e-6  # children that lose no entropy are ranked by their gain
_ZERO, _ONE = np.uint32(0), np.uint32(1)


class _Child(NamedTuple):
    links: Links
    gain: Scalar  # the reduction in length from the first parent
    entropy_loss: Scalar  # of the population's edge frequencies, if the child replaces the first parent


class _Merge(NamedTuple):
    """The exchange that joins two ports of different subtours, and joins the two ports that they were linked to."""

    cost: Scalar
    inner_port: Port
    outer_port: Port


def cross_tours(
    parents: UInt32[Array, "pairs 2 ports"], seeds: UInt32[Array, " pairs"], counts: EdgeCounts, graph: CandidateGraph
) -> UInt32[Array, "pairs ports"]:
    """Return the links of each pair's best child, or those of its first parent if no child is shorter than that.

    The best child has the largest ratio of gain to entropy loss, which keeps the population diverse.
    """

    def cross_pair(pair: tuple[Array, Array]) -> Links:
        (links, other_links), seed = pair
        donor = _align_ports(links, other_links, seed) if graph.symmetric else other_links
        return fuse_loop(lambda: _Crossover(links, donor, counts, graph).find_best_child(seed))

    return lax.map(cross_pair, (parents, seeds))


def _align_ports(links: Links, donor: Links, seed: Array) -> Links:
    """Swap the ports of some cities in `donor`, so that the edges that it shares with `links` have the same ports.

    A city without a shared edge is swapped at random, which selects one of the decompositions into AB-cycles.
    """
    first, second = (links // 2).reshape(-1, 2), (donor // 2).reshape(-1, 2)
    is_aligned = (first[:, 0] == second[:, 0]) | (first[:, 1] == second[:, 1])
    is_crossed = (first[:, 0] == second[:, 1]) | (first[:, 1] == second[:, 0])
    hashes = (jnp.arange(len(first), dtype=np.uint32) + seed) * (seed | _ONE)
    swaps = jnp.where(is_aligned | is_crossed, is_crossed, hashes >> 31)
    targets = jnp.where(swaps[:, None], donor.reshape(-1, 2)[:, ::-1], donor.reshape(-1, 2)).ravel()
    return targets ^ swaps[targets // 2]


def _fold_orbit[Carry](first: Port, visit: Callable[[Port, Carry], tuple[Port, Carry]], carry: Carry) -> Carry:
    """Apply `port, carry = visit(port, carry)` from `first` until the port is `first` again."""

    def body_fn(state: tuple[Array, Port, Carry]) -> tuple[Array, Port, Carry]:
        port, carry = visit(*state[1:])
        return port != first, port, carry

    return lax.while_loop(lambda state: state[0], body_fn, (jnp.array(True), first, carry))[2]


class _Crossover(NamedTuple):
    """The children of `links` that each take one AB-cycle from `donor`.

    No innermost loop reads an array that it writes, since XLA would copy that array in every iteration.
    """

    links: Links
    donor: Links
    counts: EdgeCounts
    graph: CandidateGraph

    def find_best_child(self, seed: Array) -> Links:
        """Build a child for each AB-cycle that shortens the edges, in the order of the ports from a random one."""
        port_count, stride = np.uint32(len(self.links)), np.uint32(1 if self.graph.symmetric else 2)
        start = 2 * (seed % np.uint32(self.graph.n))
        type State = tuple[Array, Array, Bool[Array, " ports"], Scalar, Links]

        def find_pending_offset(offset: Array, is_pending: Array) -> Array:
            def is_skipped(offset: Array) -> Array:
                return (offset < port_count) & ~read_element(is_pending, (start + offset) % port_count)

            return lax.while_loop(is_skipped, lambda offset: offset + stride, offset)

        def try_cycle(state: State) -> State:
            offset, child_count, is_pending, best_score, best_links = state
            first = (start + offset) % port_count
            gain, is_pending = self._measure_cycle(first, is_pending)

            def keep_best() -> tuple[Scalar, Links]:
                child = self._merge_subtours(first, self._apply_cycle(first, gain))
                score = child.gain / jnp.maximum(child.entropy_loss, _MIN_ENTROPY_LOSS)
                is_better = (child.gain > MIN_GAIN) & (score > best_score)
                return jnp.where(is_better, score, best_score), jnp.where(is_better, child.links, best_links)

            best_score, best_links = lax.cond(gain > MIN_GAIN, keep_best, lambda: (best_score, best_links))
            child_count += gain > MIN_GAIN
            return find_pending_offset(offset, is_pending), child_count, is_pending, best_score, best_links

        def has_next_cycle(state: State) -> Array:
            return (state[0] < port_count) & (state[1] < _MAX_CHILD_COUNT)

        is_pending = self.links != self.donor
        state = find_pending_offset(0 * start, is_pending), 0 * start, is_pending, jnp.zeros(()), self.links
        return lax.while_loop(has_next_cycle, try_cycle, state)[-1]

    def _get_length(self, origin: Port, end: Port) -> Scalar:
        return self.graph.get_distance(origin // 2, end // 2)

    def _get_log_count(self, origin: Port, end: Port, change: int) -> Scalar:
        """Return the derivative of f·log f − f halfway through a `change` of ±1 in the count f of an edge."""
        count = read_element(self.counts, origin // 2, end // 2 % np.uint32(self.counts.shape[1]))
        return jnp.log(jnp.maximum(count + change / 2, 0.5))

    def _fold_cycle[Carry](self, first: Port, visit: Callable[[Port, Port, Port, Carry], Carry], carry: Carry) -> Carry:
        """Apply `visit(old, end, new, carry)` along an AB-cycle, which replaces each edge old–end by new–end."""

        def visit_port(old: Port, carry: Carry) -> tuple[Port, Carry]:
            end = read_element(self.links, old)
            new = read_element(self.donor, end)
            return new, visit(old, end, new, carry)

        return _fold_orbit(first, visit_port, carry)

    def _measure_cycle(self, first: Port, is_pending: Array) -> tuple[Scalar, Array]:
        """Return the gain of the AB-cycle through `first`, and `is_pending` without its ports."""

        def add_gain(old: Port, end: Port, new: Port, carry: tuple[Scalar, Array]) -> tuple[Scalar, Array]:
            gain, is_pending = carry
            for port in (old, end):
                is_pending = replace_row(is_pending, port, jnp.array(False))
            return gain + (self._get_length(old, end) - self._get_length(new, end)), is_pending

        return self._fold_cycle(first, add_gain, (jnp.zeros(()), is_pending))

    def _replace_edge(self, old: Port, end: Port, new: Port, child: _Child) -> _Child:
        """Link `end` to `new` in place of `old`. The gain is not updated."""
        entropy_loss = self._get_log_count(new, end, 1) - self._get_log_count(old, end, -1)
        links = replace_row(replace_row(child.links, end, new), new, end)
        return _Child(links, child.gain, child.entropy_loss + entropy_loss)

    def _apply_cycle(self, first: Port, gain: Scalar) -> _Child:
        return self._fold_cycle(first, self._replace_edge, _Child(self.links, gain, jnp.zeros(())))

    def _merge_subtours(self, first: Port, child: _Child) -> _Child:
        """Merge each subtour of `child` into the largest, or stop with a gain of 0 once the merges have used it up."""
        labels, main_label = self._label_subtours(first, child.links)

        def merge_from(port: Port, _end: Port, _new: Port, carry: tuple[_Child, Array]) -> tuple[_Child, Array]:
            def is_separate(carry: tuple[_Child, Array]) -> Array:
                return (read_element(carry[1], port // 2) != main_label) & (carry[0].gain > MIN_GAIN)

            def merge_once(carry: tuple[_Child, Array]) -> tuple[_Child, Array]:
                child, labels = carry
                cost, inner, outer = self._find_merge(port, child, labels)
                labels, _ = _write_label(port, child.links, labels, read_element(labels, outer // 2))
                inner_end, outer_end = read_element(child.links, inner), read_element(child.links, outer)
                child = self._replace_edge(outer_end, outer, inner, child._replace(gain=child.gain - cost))
                return self._replace_edge(inner, inner_end, outer_end, child), labels

            return lax.while_loop(is_separate, merge_once, carry)

        return self._fold_cycle(first, merge_from, (child, labels))[0]

    def _label_subtours(self, first: Port, links: Links) -> tuple[Array, Port]:
        """Return each city's subtour, identified by one of its ports on the AB-cycle, and the largest subtour."""
        unlabeled = np.uint32(len(links))
        type Carry = tuple[Array, Array, Port]

        def label_from(port: Port, _end: Port, _new: Port, carry: Carry) -> Carry:
            def label_once(carry: Carry) -> Carry:
                labels, max_size, main_label = carry
                labels, size = _write_label(port, links, labels, port)
                return labels, jnp.maximum(size, max_size), lax.select(size > max_size, port, main_label)

            return lax.while_loop(lambda carry: read_element(carry[0], port // 2) == unlabeled, label_once, carry)

        labels, _, main_label = self._fold_cycle(
            first, label_from, (jnp.full(self.graph.n, unlabeled), 0 * first, first)
        )
        return labels, main_label

    def _find_merge(self, first: Port, child: _Child, labels: Array) -> _Merge:
        """Return the cheapest merge of the subtour through `first` along a candidate edge.

        If none costs less than the child's gain, the result has that cost, and its ports are arbitrary.
        """
        links, graph, label = child.links, self.graph, read_element(labels, first // 2)
        sides = (_ZERO, _ONE) if graph.symmetric else (_ZERO,)

        def visit_city(port: Port, best: _Merge) -> tuple[Port, _Merge]:
            def try_neighbor(rank: Array, best: _Merge) -> _Merge:
                neighbor = read_element(graph.candidates, port // 2, rank)

                def try_ports(best: _Merge) -> _Merge:
                    for inner in (port ^ side for side in sides):
                        for outer in ((2 * neighbor + _ONE) ^ side for side in sides):
                            inner_end, outer_end = read_element(links, inner), read_element(links, outer)
                            added = self._get_length(inner, outer) + self._get_length(outer_end, inner_end)
                            cost = added - self._get_length(inner, inner_end) - self._get_length(outer_end, outer)
                            merge = zip((cost, inner, outer), best, strict=True)
                            best = _Merge(*(lax.select(cost < best.cost, new, old) for new, old in merge))
                    return best

                return lax.cond(read_element(labels, neighbor) != label, try_ports, lambda best: best, best)

            candidate_count = np.uint32(graph.candidates.shape[1] - 1)
            ranks = lax.while_loop(
                lambda carry: carry[0] < candidate_count,
                lambda carry: (carry[0] + _ONE, try_neighbor(*carry)),
                (0 * port, best),
            )
            return read_element(links, port) ^ _ONE, ranks[1]

        return _fold_orbit(first, visit_city, _Merge(child.gain, first, first))


def _write_label(first: Port, links: Links, labels: Array, label: Port) -> tuple[Array, Array]:
    """Return `labels` with `label` at each city of the subtour through `first`, and the number of those cities."""

    def visit_city(port: Port, carry: tuple[Array, Array]) -> tuple[Port, tuple[Array, Array]]:
        return read_element(links, port) ^ _ONE, (replace_row(carry[0], port // 2, label), carry[1] + _ONE)

    return _fold_orbit(first, visit_city, (labels, 0 * first))
