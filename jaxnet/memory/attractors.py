"""Convergence conditions, fixed points and basins of attraction of a discrete Hopfield network."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy import sparse

from jaxnet.core.arrays import as_real_array
from jaxnet.memory.memory import Memory, OrderLike
from jaxnet.memory.pattern_codec import align_labels
from jaxnet.memory.relaxation import relax_states
from jaxnet.networks.discrete_hopfield import DiscreteHopfield
from jaxnet.problems.spin.couplings import LowRankCouplings
from jaxnet.validation import InputError, as_count

_MAX_ENUMERATED_NEURONS = 16


class Conditions(NamedTuple):
    """The result of `weight_conditions`: the properties of the weight matrix W, up to rounding error.

    Attributes:
        symmetric: Whether W = Wᵀ.
        nonnegative_diagonal: Whether no diagonal entry of W is negative.
        nonnegative_definite: Whether W + Wᵀ is positive semidefinite.
        stable: Whether each pattern is a fixed point.
    """

    symmetric: bool
    nonnegative_diagonal: bool
    nonnegative_definite: bool
    stable: Bool[np.ndarray, " patterns"]

    @property
    def serial_converges(self) -> bool:
        """Whether serial updates are guaranteed to reach a fixed point."""
        return self.symmetric and self.nonnegative_diagonal

    @property
    def parallel_converges(self) -> bool:
        """Whether parallel updates are guaranteed to reach a fixed point. Symmetry alone also allows 2-cycles."""
        return self.symmetric and self.nonnegative_definite


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Attractors:
    """The result of `attractors`: fixed points and the sizes of their basins, which include the fixed point itself.

    Attributes:
        states: The fixed points as rows, in order of increasing energy.
        energies: The energy of each fixed point.
        weak: The number of initial states from which some serial update order reaches it. None with `samples`.
        strong: The number of initial states from which every serial update order reaches it. None with `samples`.
        reached: The number of initial states from which the network's update order reaches it.
        restless: The number of initial states that do not converge to a fixed point under that order.
        starts: The total number of initial states: 2ⁿ, or `samples`.
    """

    states: Int[np.ndarray, "attractors n"]
    energies: Float[np.ndarray, " attractors"]
    weak: Int[np.ndarray, " attractors"] | None
    strong: Int[np.ndarray, " attractors"] | None
    reached: Int[np.ndarray, " attractors"]
    restless: int
    starts: int

    def __repr__(self) -> str:
        unconverged = f"{self.restless:,} of {self.starts:,} {'sampled' if self.weak is None else 'possible'} starts"
        return f"Attractors({len(self.states):,} fixed points; {unconverged} reach none)"


class _HostNetwork:
    """A deterministic `DiscreteHopfield` network with its weights and thresholds as dense NumPy arrays."""

    def __init__(self, source: DiscreteHopfield | Memory, order: OrderLike = None) -> None:
        network = source.network() if isinstance(source, Memory) else source
        if not isinstance(network, DiscreteHopfield) or network.weights is None or network.temperature is not None:
            expected = "a `Memory` with weights, or a `DiscreteHopfield` with `weights` and no `temperature`"
            raise InputError(f"`network` must be {expected}, but is {source!r:.60}.")
        self.network, weights = network if order is None else network.replace(order=order), network.weights
        self.weights = np.asarray(weights.to_host_matrix() if isinstance(weights, LowRankCouplings) else weights)
        self.n, self.off_value = len(self.weights), -1 if network.states == "bipolar" else 0
        self.thresholds = network.thresholds + np.zeros(self.n)
        self.tolerances = 1e-12 * (abs(self.weights).sum(1) + abs(self.thresholds))  # of each neuron's local field

    def mark_unstable_neurons(self, states: np.ndarray) -> Bool[np.ndarray, "states n"]:
        """Return whether an update would flip each neuron, for each row of `states`."""
        return np.where(states > 0, 1, -1) * (states @ self.weights.T - self.thresholds) < -self.tolerances


def weight_conditions(network: DiscreteHopfield | Memory, patterns: ArrayLike | None = None) -> Conditions:
    """Test the sufficient conditions for convergence on a network's weights, and the stability of patterns.

    `network` is a `Memory` with weights, or a `DiscreteHopfield` with `weights` and no `temperature`. The rows of
    `patterns` are the states to test, by default a memory's stored patterns.
    """
    host = _HostNetwork(network)
    values: object = patterns
    if patterns is None:
        values = network.rows if isinstance(network, Memory) else np.zeros((0, host.n))
    elif isinstance(network, Memory):
        values = align_labels("patterns", patterns, network._codec.shape, network._codec.labels)
    rows, weights, tolerance = np.atleast_2d(as_real_array("patterns", values)), host.weights, host.tolerances.max()
    if rows.shape[1:] != (host.n,) or not np.isin(rows, (host.off_value, 1)).all():
        actual = f"has shape {rows.shape} and includes the values {np.unique(rows)[:4]}"
        raise InputError(f"`patterns` must be rows of {host.n} entries, each {host.off_value} or 1, but {actual}.")
    return Conditions(
        symmetric=bool(abs(weights - weights.T).max() <= tolerance),
        nonnegative_diagonal=bool(weights.diagonal().min() >= -tolerance),
        nonnegative_definite=bool(np.linalg.eigvalsh(weights + weights.T)[0] >= -2 * tolerance),
        stable=np.asarray(~host.mark_unstable_neurons(rows).any(1)),
    )


def attractors(
    network: DiscreteHopfield | Memory, *, order: OrderLike = None, samples: int | None = None, seed: int = 0
) -> Attractors:
    """Find the fixed points of a discrete network and the sizes of their basins, running at most 200 sweeps.

    Args:
        network: A `Memory` with weights, or a `DiscreteHopfield` with `weights` and no `temperature`.
        order: An update order that replaces the network's. It affects `reached` and `restless`.
        samples: The number of random initial states. By default all 2ⁿ states are enumerated, for up to 16 neurons.
        seed: The seed of the random initial states.
    """
    host = _HostNetwork(network, order)
    if samples is not None:
        rng = np.random.default_rng(as_count("seed", seed, minimum=0))
        bits = rng.integers(2, size=(as_count("samples", samples), host.n))
    elif host.n <= _MAX_ENUMERATED_NEURONS:
        bits = np.arange(2**host.n)[:, None] >> np.arange(host.n) & 1
    else:
        raise InputError(f"`network` has {host.n} neurons, but at most 16 can be enumerated. Pass `samples=10_000`.")
    starts = np.where(bits, 1, host.off_value).astype(np.int8)
    final_states, is_converged, _ = relax_states(host.network, starts, max_checks=200)
    states, counts = _count_distinct_states(final_states[is_converged])
    energies = (states * (host.thresholds - states @ host.weights.T / 2)).sum(1)
    ranking = np.argsort(energies, kind="stable")
    states = states[ranking].astype(int)
    weak, strong = (None, None) if samples else _compute_basin_sizes(host.mark_unstable_neurons(starts), states)
    return Attractors(states, energies[ranking], weak, strong, counts[ranking], int((~is_converged).sum()), len(starts))


def _count_distinct_states(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of `states` in order, and their counts. Packed bits sort much faster than rows."""
    packed = np.ascontiguousarray(np.packbits(states > 0, axis=1))
    _, indices, counts = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_counts=True)
    return states[indices], counts


def _compute_basin_sizes(is_unstable: np.ndarray, fixed_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weak and the strong basin size of each row of `fixed_points`, on the graph of single-neuron flips.

    Bit j of a state's index is neuron j. `is_unstable[i, j]` says that state i has an edge that flips neuron j.
    """
    from scipy.sparse.csgraph import breadth_first_order

    (state_count, n), (sources, neurons) = is_unstable.shape, np.nonzero(is_unstable)
    roots, targets = (fixed_points > 0) @ 2 ** np.arange(n), sources ^ (1 << neurons)
    reverse = sparse.csr_array((np.ones(len(sources)), (targets, sources)), (state_count, state_count))
    in_degrees = np.diff(reverse.indptr)
    weak = [len(breadth_first_order(reverse, i, return_predecessors=False)) if in_degrees[i] else 1 for i in roots]
    # A state is in a strong basin if all its successors are. The label −1 means that a state is in none so far.
    labels, neighbors = np.full(state_count, -1), np.arange(state_count)[:, None] ^ (1 << np.arange(n))
    labels[roots] = np.arange(len(roots))
    while True:
        neighbor_labels = labels[neighbors]
        min_label = np.where(is_unstable, neighbor_labels, state_count).min(1)
        max_label = np.where(is_unstable, neighbor_labels, -1).max(1)
        if not (is_new := (labels < 0) & (min_label == max_label) & (min_label >= 0)).any():
            return np.array(weak, int), np.bincount(labels[labels >= 0], minlength=len(roots))
        labels[is_new] = min_label[is_new]
