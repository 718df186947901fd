"""A population of tours that evolves by edge assembly crossover."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Int, UInt32

from jaxnet.backend.compilation import CompiledFunction
from jaxnet.engine.executor import Executor
from jaxnet.engine.jobs import PreparedInstance
from jaxnet.engine.run_control import RunControl
from jaxnet.problems.tsp.construction import Cities
from jaxnet.solving.search.edge_assembly import cross_tours
from jaxnet.solving.search.partition_crossover import DistanceFunction, trace_tour

PAIRS_PER_BATCH = 16
_BUCKET_COUNT = 251  # a prime, so that the rows of a grid do not collide
_MAX_STALLED_GENERATIONS = 50  # without a shorter best tour
_MAX_UNCHANGED_GENERATIONS = 3


class TourPopulation:
    """Tours in the representation of `edge_assembly.py`. Their number must be a multiple of `PAIRS_PER_BATCH`."""

    def __init__(self, tours: Int[np.ndarray, "size n"], distance: DistanceFunction, symmetric: bool) -> None:
        (size, n), successors = tours.shape, np.roll(tours, -1, 1)
        self._distance, self._symmetric = distance, symmetric
        self._links = np.empty((size, 2 * n), np.uint32)
        np.put_along_axis(self._links, 2 * tours, 2 * successors + 1, 1)
        np.put_along_axis(self._links, 2 * successors + 1, 2 * tours, 1)
        self._edge_counts, self.lengths = np.zeros((n, _BUCKET_COUNT), np.int16), np.zeros(size)
        for index, links in enumerate(self._links):
            self._count_edges(np.full(2 * n, index), np.arange(2 * n), links, 1)

    def get_best_tour(self) -> Cities:
        neighbors = self._links[self.lengths.argmin()].astype(int) // 2
        cities = np.arange(len(neighbors) // 2)
        if not self._symmetric:
            return trace_tour(cities, neighbors[::2], symmetric=False)
        origins = np.repeat(cities, 2)
        return trace_tour(origins, neighbors, symmetric=True)

    def evolve(
        self,
        instance: PreparedInstance,
        dtype: np.dtype,
        device: jax.Device,
        control: RunControl,
        rng: np.random.Generator,
    ) -> Iterator[Cities]:
        """Run generations until the population converges or `control` stops, and yield each new best tour.

        In a generation, each tour is replaced by its best child with the next tour in a random cyclic order.
        """
        size, graph = len(self._links), instance.get_device_data(dtype, device)

        def cross_batch(batch: tuple[np.ndarray, np.ndarray], _: jax.Device) -> np.ndarray:
            pairs, seeds = batch
            return np.asarray(crossover(self._links[pairs], seeds, self._edge_counts, graph))

        with control.exclude_compilation():
            zeros = np.zeros((PAIRS_PER_BATCH, 2), np.uint32)
            crossover = CompiledFunction(cross_tours, device, self._links[zeros], zeros[:, 0], self._edge_counts, graph)
            crossover.compile()
        stalled_count = unchanged_count = 0
        with Executor([device], dtype, control) as executor:
            while stalled_count < _MAX_STALLED_GENERATIONS and unchanged_count < _MAX_UNCHANGED_GENERATIONS:
                order, best_length = rng.permutation(size), self.lengths.min()
                pairs = np.stack([order, np.roll(order, 1)], 1).reshape(-1, PAIRS_PER_BATCH, 2)
                seeds = rng.integers(2**32, size=pairs.shape[:2], dtype=np.uint32)
                children = executor.map(cross_batch, list(zip(pairs, seeds, strict=True)))
                batches = zip(pairs[..., 0], children, strict=True)
                changes = [self._replace_tours(indices, links) for indices, links in batches if links is not None]
                is_improved = self.lengths.min() < best_length - 1e-12 * abs(best_length)
                stalled_count = 0 if is_improved else stalled_count + 1
                unchanged_count = 0 if any(changes) else unchanged_count + 1
                if is_improved:
                    yield self.get_best_tour()
                if control.should_stop():
                    return

    def _replace_tours(self, indices: Int[np.ndarray, " pairs"], links: UInt32[np.ndarray, "pairs ports"]) -> bool:
        """Replace the tours at `indices` by `links`, and return whether any of them changed."""
        old_links = self._links[indices]
        rows, ports = np.divmod(np.flatnonzero(links != old_links), links.shape[1])
        self._count_edges(indices[rows], ports, old_links[rows, ports], -1)
        self._count_edges(indices[rows], ports, links[rows, ports], 1)
        self._links[indices] = links
        return len(rows) > 0

    def _count_edges(self, indices: np.ndarray, ports: np.ndarray, end_ports: np.ndarray, sign: int) -> None:
        """Add the edges from `ports` to `end_ports`, times `sign`, to the counts and to the lengths at `indices`."""
        is_outgoing = self._symmetric | (ports % 2 == 0)
        origins, ends = ports[is_outgoing] // 2, end_ports[is_outgoing].astype(int) // 2
        np.add.at(self._edge_counts, (origins, ends % _BUCKET_COUNT), np.int16(sign))
        weight = sign / 2 if self._symmetric else sign  # a symmetric edge is listed at both of its ports
        np.add.at(self.lengths, indices[is_outgoing], weight * self._distance(origins, ends))
