"""The compile-time settings of restarts: how often they are inspected, and the form of their loop."""

from jaxnet.core.network import Network
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import has_schedules
from jaxnet.engine.jobs import PreparedInstance, RunOptions
from jaxnet.engine.loop import LoopOptions
from jaxnet.engine.plan import Plan
from jaxnet.engine.restart_tracker import MAX_BLOCK_LENGTH, TrackerConfig
from jaxnet.problems.tsp.encoding import TourGrid

_MAX_FUSED_NEURONS = 4096  # in a batch; up to this size, launching CPU kernels costs more than running them
_MAX_FUSED_TOUR_NEURONS = 256  # in a restart; up to this size, a tile is near the size of a core's L1 cache
_TILE_SIZE = 32  # restarts
_MIN_DENSE_STEPS = 10  # in a block; a shorter block is mostly overhead, and ends before a solution forms
_MAX_BLOCK_WORK = 3_000_000  # neuron updates, above which a block is shortened so that a time limit can be met


def choose_tracker_config(network: Network, problem: Problem, options: RunOptions, plan: Plan) -> TrackerConfig:
    """Return the intervals at which restarts of `network` on `problem` are inspected and recorded."""
    neuron_count = network.neuron_count(problem)
    interval, work = _choose_check_interval(neuron_count, options.update), neuron_count * problem.work_per_neuron
    min_length = min(_MIN_DENSE_STEPS, _MAX_BLOCK_WORK // work)
    cpu_block_length = min(interval, max(_choose_check_interval(work, options.update), min_length))
    return TrackerConfig(
        check_every=int(network.check_every or (MAX_BLOCK_LENGTH if network.sweeps else interval)),
        # A schedule can change a converged state, and a history must cover the entire run.
        early_stop=options.early_stop and not has_schedules(network) and not options.quantities,
        quantities=options.quantities,
        record_every=options.record_every,
        max_block_length=cpu_block_length if plan.is_on_cpu else MAX_BLOCK_LENGTH,
        is_on_cpu=plan.is_on_cpu,
    )


def choose_loop_options(
    network: Network, instance: PreparedInstance, plan: Plan, config: TrackerConfig, update: str
) -> LoopOptions:
    """Return the options of the XLA loop. A CPU fuses a sweep, a small batch, or the tiles of a small tour."""
    neuron_count, options = network.neuron_count(instance.problem), LoopOptions("xla", config.slot_count)
    if not plan.is_on_cpu:
        return options
    if network.sweeps or neuron_count * plan.batch_size <= _MAX_FUSED_NEURONS:
        return options._replace(backend="fused")
    if not isinstance(instance.data, TourGrid) or neuron_count > _MAX_FUSED_TOUR_NEURONS or update == "serial":
        return options
    # `record_every` shortens the blocks. That may disable tiles, but not fusion, which changes the rounding.
    is_tiled = plan.batch_size % _TILE_SIZE == 0 and config.block_length >= _MIN_DENSE_STEPS
    return options._replace(backend="fused", tile_size=_TILE_SIZE if is_tiled else None)


def _choose_check_interval(neuron_count: int, update: str) -> int:
    """Return the number of steps between inspections.

    An inspection costs about two steps. The interval is shorter for slow steps, so that a time limit can be met.
    """
    return min(max((2_000 if update == "serial" else 1_000_000) // neuron_count, 1), MAX_BLOCK_LENGTH)
