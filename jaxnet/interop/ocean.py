"""A dimod sampler for D-Wave's Ocean tools. It requires the `dimod` extra."""

import secrets
from collections.abc import Sequence

import dimod
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from dimod.core.initialized import InitialStateGenerator
from dimod.typing import SamplesLike
from jaxtyping import Int
from scipy import sparse

from jaxnet import presets
from jaxnet.backend.tracing import filter_jit
from jaxnet.core.arrays import as_real_array, cast_floats, create_key
from jaxnet.core.capabilities import SupportsInitFromPotentials
from jaxnet.core.labels import check_no_labels_or_mask, has_labels
from jaxnet.core.network import Network, State
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import Geometric
from jaxnet.engine.results import Status
from jaxnet.engine.run_control import as_time_limit
from jaxnet.interop.constrained_models import VariableDomains, build_program, check_constraints
from jaxnet.networks.augmented_lagrangian import LagrangianState
from jaxnet.networks.chaotic import ChaoticNetwork
from jaxnet.networks.coherent_ising_machine import PulseState
from jaxnet.networks.continuous_hopfield import ContinuousHopfield
from jaxnet.networks.discrete_hopfield import DiscreteHopfield, NoisyState
from jaxnet.networks.simulated_bifurcation import Oscillators
from jaxnet.problems.spin.problem import Ising
from jaxnet.solving.arguments import check_omitted
from jaxnet.solving.penalties.detection import has_penalties
from jaxnet.solving.result import Result
from jaxnet.solving.solve import solve
from jaxnet.solving.starts import starts
from jaxnet.validation import InputError, as_count

type Spins = Int[np.ndarray, "reads variables"]
type Bits = Int[np.ndarray, "reads variables"]

_DEFAULT_SWEEP_COUNT = 1000
_TABU_READ_STEPS = 2
_TABU_READS_FRACTION = 0.25  # of the time limit, at most


class HopfieldSampler(dimod.Sampler, dimod.Initialized):
    """A drop-in replacement for Ocean's `SimulatedAnnealingSampler`, which also samples constrained models.

    `network` is the name of a preset or a network: one for Ising models, or one for binary programs if the model is
    constrained. By default `solve` selects one.
    """

    def __init__(self, network: Network | str | None = None) -> None:
        self.network = network

    @property
    def parameters(self) -> dict[str, list[str]]:
        names = ("num_reads", "num_sweeps", "seed", "beta_range", "initial_states", "initial_states_generator")
        return {name: [] for name in (*names, "time_limit")}

    @property
    def properties(self) -> dict[str, object]:
        return {}

    def sample(
        self,
        bqm: dimod.BinaryQuadraticModel | dimod.ConstrainedQuadraticModel,
        *,
        num_reads: int | None = None,
        num_sweeps: int | None = None,
        seed: int | None = None,
        beta_range: Sequence[float] | None = None,
        initial_states: SamplesLike | None = None,
        initial_states_generator: InitialStateGenerator = "random",
        time_limit: float | None = None,
        **unknown: object,
    ) -> dimod.SampleSet:
        """Run `num_reads` independent restarts on `bqm`, and return their final states.

        If `bqm` has penalty terms, and the network, the sweeps and the initial states are left to their defaults, the
        first read is instead the result of `solve`, which fills `time_limit`. The others are short tabu searches.

        Args:
            bqm: The binary quadratic model to minimize. A constrained model is passed on to `sample_cqm`.
            num_reads: The number of restarts. The default is the number of `initial_states`, or 1.
            num_sweeps: The number of sweeps in each restart. With 0, the initial states are returned.
            seed: The random seed. By default each call draws a new one.
            beta_range: The inverse temperatures of the first and the last sweep, which are interpolated geometrically.
            initial_states: The samples to start from, as a data frame or in any form that `dimod.as_samples` accepts.
            initial_states_generator: How to extend `initial_states` to `num_reads`: `"random"`, `"tile"` or `"none"`.
            time_limit: The time in seconds, excluding compilation. Reads that have not started by then are omitted.
            **unknown: Arguments of other samplers, which are ignored with a warning.
        """
        self.remove_unknown_kwargs(**unknown)
        if isinstance(bqm, dimod.CQM):
            return self.sample_cqm(
                bqm,
                time_limit=time_limit,
                num_reads=num_reads,
                num_sweeps=num_sweeps,
                seed=seed,
                initial_states=initial_states,
                initial_states_generator=initial_states_generator,
                beta_range=beta_range,
            )
        seed, num_reads, num_sweeps = _validate_counts(seed, num_reads, num_sweeps)
        labels, network = list(bqm.variables), self.network
        if initial_states is not None or beta_range is not None:
            network = presets.annealed_hopfield() if network is None else presets.as_network(network)
            if beta_range is not None:
                num_sweeps = (network.steps or _DEFAULT_SWEEP_COUNT) if num_sweeps is None else num_sweeps
                network = _apply_beta_range(network, beta_range, num_sweeps)
        model, spins = bqm.change_vartype(dimod.SPIN, inplace=False), None
        has_sweeps = bool(labels) and num_sweeps != 0
        if initial_states is not None or not has_sweeps:
            spins = self._parse_spins(model, initial_states, initial_states_generator, num_reads, seed)
        if has_sweeps:
            h, (rows, columns, couplings), *_ = model.to_numpy_vectors(labels)
            J = sparse.coo_array((couplings.astype(float), (rows, columns)), (len(h), len(h)))
            problem = Ising(J, h.astype(float))
            if network is None and num_sweeps is None and has_penalties(problem):
                spins = _solve_penalty_model(problem, num_reads or 1, seed, time_limit)
            else:
                result = _run_reads(problem, network, spins, num_reads or 1, num_sweeps, seed, time_limit)
                spins = _get_final_solutions(result)
        samples = spins if bqm.vartype is dimod.SPIN else (np.asarray(spins) + 1) // 2
        return dimod.SampleSet.from_samples_bqm((samples, labels), bqm, info={"seed": seed})

    def sample_cqm(
        self,
        cqm: dimod.ConstrainedQuadraticModel,
        time_limit: float | None = None,
        *,
        num_reads: int | None = None,
        num_sweeps: int | None = None,
        seed: int | None = None,
        initial_states: SamplesLike | None = None,
        initial_states_generator: InitialStateGenerator = "random",
        **unknown: object,
    ) -> dimod.SampleSet:
        """Minimize `cqm`, whose variables have two values each and whose constraints are linear and hard.

        With `num_reads` or `initial_states`, each read is the best feasible state of an independent restart. Otherwise
        `solve` plans the search and fills `time_limit`, and the samples are distinct. The arguments are as in `sample`.

        Returns:
            The feasible samples, so that `first` is the best of them. If there is none, it has the infeasible ones.
            The fields `is_feasible` and `is_satisfied` are computed by dimod.
        """
        self.remove_unknown_kwargs(**unknown)
        if not isinstance(cqm, dimod.CQM):
            raise InputError(f"`cqm` must be a ConstrainedQuadraticModel, but has type {type(cqm).__name__}.")
        check_omitted({"beta_range": unknown.get("beta_range")}, "a constrained model")
        seed, num_reads, num_sweeps = _validate_counts(seed, num_reads, num_sweeps)
        domains, spins = VariableDomains.from_model(cqm), None
        check_constraints(cqm)
        has_sweeps = bool(domains.labels) and num_sweeps != 0
        if initial_states is not None or not has_sweeps:
            model = dimod.BQM(dict.fromkeys(domains.labels, 0), {}, 0, dimod.SPIN)
            spins = self._parse_spins(model, initial_states, initial_states_generator, num_reads, seed, domains)
        if has_sweeps:
            program = build_program(cqm, domains)
            bits = _get_best_bits(_run_reads(program, self.network, spins, num_reads, num_sweeps, seed, time_limit))
        else:
            bits = np.asarray(spins) > 0
        values = domains.decode_bits(bits)
        values = np.unique(values, axis=0) if num_reads is None and initial_states is None else values
        sample_set = dimod.SampleSet.from_samples_cqm((values, domains.labels), cqm, info={"seed": seed})
        if (is_feasible := sample_set.record.is_feasible).any():
            return dimod.SampleSet(sample_set.record[is_feasible], sample_set.variables, sample_set.info, "INTEGER")
        return sample_set

    def _parse_spins(
        self,
        bqm: dimod.BQM,
        states: SamplesLike | None,
        generator: InitialStateGenerator,
        count: int | None,
        seed: int,
        domains: VariableDomains | None = None,
    ) -> Spins:
        """Return `states`, extended to `count` rows by `generator`, as spins in the variable order of `bqm`.

        If `domains` is set, `states` holds its values, of which the higher one is the spin 1.
        """
        if has_labels(states):
            states = np.asarray(states), list(getattr(states, "columns" if hasattr(states, "columns") else "index"))
        check_no_labels_or_mask("initial_states", states)
        try:
            if states is not None:
                values, labels = dimod.as_samples(states)
                if domains is not None:
                    values, labels = np.where(domains.encode_values(values, labels), 1, -1), domains.labels
                states = values.astype(np.result_type(values, np.int8)), labels  # dimod converts to spins in place
            parsed = self.parse_initial_states(bqm, states, generator, count, seed % 2**32).initial_states
        except (TypeError, ValueError) as error:
            raise InputError(f"`initial_states` must set each variable to one of its two values: {error}.") from None
        return parsed.record.sample[:, list(map(parsed.variables.index, bqm.variables))].astype(np.int8)


def _validate_counts(seed: int | None, reads: int | None, sweeps: int | None) -> tuple[int, int | None, int | None]:
    """Return the arguments `seed`, `num_reads` and `num_sweeps` after validation, with a new seed in place of None."""
    return (
        secrets.randbits(32) if seed is None else as_count("seed", seed, minimum=0, maximum=2**63 - 1),
        None if reads is None else as_count("num_reads", reads),
        None if sweeps is None else as_count("num_sweeps", sweeps, minimum=0),
    )


def _run_reads(
    problem: Problem,
    network: Network | str | None,
    initial_spins: Spins | None,
    read_count: int | None,
    steps: int | None,
    seed: int,
    time_limit: float | None,
) -> Result:
    """Run one restart from each row of `initial_spins`, or else `read_count` restarts, or else a planned search."""
    init = None
    if initial_spins is not None:
        network = presets.as_network(presets.get_default_name(problem) if network is None else network)
        init, read_count = _build_initial_states(network, problem, initial_spins, seed), len(initial_spins)
    return solve(problem, network, restarts=read_count, steps=steps, seed=seed, init=init, time_limit=time_limit)


def _solve_penalty_model(problem: Ising, read_count: int, seed: int, time_limit: float | None) -> Spins:
    """Return the solution of the default search, followed by those of `read_count` − 1 short tabu searches."""
    reads = np.zeros((0, problem.n), np.int8)
    if read_count > 1:
        limit = time_limit and _TABU_READS_FRACTION * time_limit
        count, steps = read_count - 1, _TABU_READ_STEPS
        result = solve(problem, "tabu", restarts=count, steps=steps, seed=seed, dtype=np.float64, time_limit=limit)
        reads, time_limit = _get_final_solutions(result), time_limit and as_time_limit(time_limit - result.seconds)
    return np.vstack([np.asarray(solve(problem, seed=seed, time_limit=time_limit).solution, np.int8), reads])


def _get_best_bits(result: Result) -> Bits:
    """Return the best feasible bits of each read, or its final bits if it found none."""
    best_bits = result.best_solutions[result.status != Status.NOT_RUN]
    bits = np.where(best_bits < 0, _get_final_solutions(result), best_bits)
    is_planned = result.settings["restarts"] is None  # it retains only its first restarts, which may lack the best
    return np.vstack([bits, result.solution]) if is_planned and result.solution is not None else bits


def _get_final_solutions(result: Result) -> Int[np.ndarray, "reads variables"]:
    """Return the final solutions of the restarts that started. Raise `KeyboardInterrupt` if Ctrl-C stopped them."""
    if result.stopped_by == "interrupt":
        raise KeyboardInterrupt
    return result.solutions[result.status != Status.NOT_RUN]


def _apply_beta_range(network: Network, beta_range: Sequence[float], sweep_count: int) -> Network:
    """Return `network` with a geometric schedule whose last sweep has the temperature 1/beta_range[1]."""
    betas = as_real_array("beta_range", beta_range)
    if betas.shape != (2,) or not (np.isfinite(betas) & (betas > 0)).all():
        raise InputError(f"`beta_range` must be two finite positive numbers, but is {beta_range!r}.")
    if not isinstance(network, DiscreteHopfield):
        raise InputError(f"`beta_range` requires a `DiscreteHopfield`. {type(network).__name__} has no temperature.")
    first, last = 1 / betas if sweep_count > 1 else 1 / betas[[1, 1]]
    # A schedule reaches its final value one step after the last sweep.
    end = last * (last / first) ** (1 / max(sweep_count - 1, 1))
    return network.replace(temperature=Geometric(first, end), relative=False)


def _build_initial_states(network: Network, problem: Problem, spins: Spins, seed: int) -> State:
    """Return a batch of states of `network` that decode to `spins`, with an independent noise seed for each read."""
    if isinstance(network, SupportsInitFromPotentials):
        keys = jax.random.split(create_key(seed % 2**31), len(spins))
        data = cast_floats(network.prepare(problem), jnp.result_type(float))
        return filter_jit(jax.vmap(network.init_from_potentials, (0, 0, None)))(keys, jnp.asarray(spins), data)
    states = starts(network, problem, len(spins), seed)
    if isinstance(states, NoisyState):
        return states._replace(a=spins)
    if isinstance(states, PulseState):
        return states._replace(x=spins.astype(float))
    if isinstance(states, Oscillators):
        return Oscillators(spins.astype(float), np.zeros(spins.shape))
    if isinstance(states, LagrangianState) and eqx.is_array(states.neurons):
        return states._replace(neurons=spins)
    if isinstance(network, DiscreteHopfield | ChaoticNetwork | ContinuousHopfield):
        return spins
    raise InputError(f"`initial_states` is not supported for {type(network).__name__}. Use `jn.solve(init=...)`.")
