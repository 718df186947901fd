"""Generate the tours, graphs, functions and networks that several benchmarks use."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import jaxnet as jn

# A function (rng, count) that returns the weights of `count` edges.
type WeightSampler = Callable[[np.random.Generator, int], np.ndarray]


def make_random_tsp(city_count: int, seed: int = 0) -> jn.TSP:
    """Return a Euclidean TSP whose cities are uniformly distributed in the unit square."""
    return jn.TSP.from_coordinates(np.random.default_rng(seed).random((city_count, 2)), name=f"random{city_count}")


def generate_training_tsps(rng: np.random.Generator, city_count: int) -> list[jn.TSP]:
    """Return four Euclidean TSPs, whose cities are uniform, clustered, heavy-tailed and on a jittered grid."""
    uniform = rng.random((city_count, 2)) * [rng.uniform(1, 2), 1]
    centers = rng.random((rng.integers(3, 9), 2))
    clustered = rng.choice(centers, city_count) + rng.normal(0, rng.uniform(0.04, 0.1), (city_count, 2))
    grid_size = int((2.5 * city_count) ** 0.5)
    cells = np.stack(divmod(rng.choice(grid_size**2, city_count, replace=False), grid_size), 1)
    jittered_grid = cells * [rng.uniform(1, 2), 1] + rng.normal(0, 0.1, (city_count, 2))
    heavy_tailed = rng.standard_t(4, (city_count, 2))
    return [jn.TSP.from_coordinates(coordinates) for coordinates in (uniform, clustered, heavy_tailed, jittered_grid)]


def draw_signs(rng: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
    """Return an array whose entries are −1 or 1 with equal probability."""
    return rng.choice([-1, 1], shape)


def make_unit_weights(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return `count` ones. It is a `WeightSampler` that does not use `rng`."""
    return np.ones(count)


def make_random_graph(vertex_count: int, edge_count: int, draw_weights: WeightSampler, seed: int = 0) -> jn.MaxCut:
    """Return Max-Cut on a sparse graph of `edge_count` random vertex pairs, less any duplicates."""
    rng = np.random.default_rng(seed)
    vertex_pairs = rng.integers(vertex_count, size=(edge_count, 2))
    return _build_graph(vertex_count, vertex_pairs, draw_weights, rng, f"random {vertex_count}, {edge_count}")


def make_toroidal_graph(row_count: int, column_count: int, draw_weights: WeightSampler, seed: int = 0) -> jn.MaxCut:
    """Return Max-Cut on a square lattice with periodic boundaries."""
    grid = np.arange(row_count * column_count).reshape(row_count, column_count)
    vertex_pairs = np.concatenate([np.stack([grid, np.roll(grid, 1, axis)], -1).reshape(-1, 2) for axis in (0, 1)])
    name = f"toroidal {row_count} × {column_count}"
    return _build_graph(grid.size, vertex_pairs, draw_weights, np.random.default_rng(seed), name)


def make_planar_union(vertex_count: int, draw_weights: WeightSampler, seed: int = 0) -> jn.MaxCut:
    """Return Max-Cut on the union of two random planar triangulations, like the graphs that Gset calls planar.

    Each triangulation inserts the vertices, in order, into random faces, so the first vertices have high degrees.
    """
    rng, vertex_pairs = np.random.default_rng(seed), [(0, 1), (0, 2), (1, 2)]
    for _ in range(2):
        faces = [(0, 1, 2), (0, 1, 2)]
        for vertex in range(3, vertex_count):
            a, b, c = faces.pop(rng.integers(len(faces)))
            faces += [(a, b, vertex), (a, c, vertex), (b, c, vertex)]
            vertex_pairs += [(a, vertex), (b, vertex), (c, vertex)]
    retained_pairs = np.array(vertex_pairs)[rng.random(len(vertex_pairs)) < 0.99]
    return _build_graph(vertex_count, retained_pairs, draw_weights, rng, f"planar {vertex_count}")


def _build_graph(
    vertex_count: int, vertex_pairs: np.ndarray, draw_weights: WeightSampler, rng: np.random.Generator, name: str
) -> jn.MaxCut:
    """Return Max-Cut on the distinct rows of `vertex_pairs`, with weights from `draw_weights`."""
    rows, columns = np.unique(np.sort(vertex_pairs, 1), axis=0).T
    weights = sparse.coo_array((draw_weights(rng, len(rows)), (rows, columns)), (vertex_count, vertex_count))
    return jn.MaxCut(weights, name=name)


def make_dense_graph(vertex_count: int, seed: int = 0) -> jn.MaxCut:
    """Return Max-Cut on a complete graph with random weights ±1."""
    weights = draw_signs(np.random.default_rng(seed), (vertex_count, vertex_count))
    return jn.MaxCut(np.triu(weights, 1), name=f"dense {vertex_count}")


def make_rastrigin_problem(dimension: int) -> jn.Function:
    """Return the Rastrigin function, without its constant term, on the box [−4, 6] in each coordinate."""
    return jn.Function(_evaluate_rastrigin, [(-4, 6)] * dimension)


def _evaluate_rastrigin(x: jax.Array) -> jax.Array:
    return (x**2 - 10 * jnp.cos(2 * np.pi * x)).sum()


def make_two_neuron_circuit() -> jn.ContinuousHopfield:
    """Return a bistable continuous Hopfield network of two neurons that excite each other."""
    return jn.ContinuousHopfield(jn.QuadraticEnergy([[0, 1], [1, 0]]), jn.Tanh(u0=0.5))
