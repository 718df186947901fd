"""Tables of given costs, which pass through a study's journal entries and collector, but not through the engine."""

import itertools
import json

import numpy as np

import jaxnet as jn
from jaxnet.engine.results import STATUS_CODES, Status
from jaxnet.engine.summaries import JobSummary
from jaxnet.studies.collector import StudyCollector
from jaxnet.studies.entries import summarize_restarts
from jaxnet.studies.layout import RestartRange, StudyLayout

PROBLEM = jn.Ising(None, [0.1, 0.7])  # it determines only the tolerances


def make_table(
    costs, *, best_costs=None, steps=10, grid=None, repeats=1, sign=1, reference=None, sizes=2, names="abc", shard=None
):
    """`costs` has the axes (network, problem, index in the series). Each step takes one millisecond."""
    costs = np.array(costs, float)
    best_costs = costs if best_costs is None else np.array(best_costs, float)
    network_count, problem_count, length = costs.shape
    steps, grid, shard = np.broadcast_to(steps, costs.shape), grid or {}, shard or length
    references = [None if cost is None else (cost, 1e-9) for cost in np.broadcast_to(reference, problem_count).tolist()]
    labels = list(names[:network_count]), [f"p{index}" for index in range(problem_count)]
    restarts = length // repeats // int(np.prod([len(values) for values in grid.values()]))
    sizes = np.broadcast_to(sizes, problem_count).tolist()
    layout = StudyLayout(*labels, [sign] * problem_count, references, grid, restarts, repeats, sizes)
    collector = StudyCollector(layout)
    for network, problem, start in itertools.product(*map(range, costs.shape[:2]), range(0, length, shard)):
        span = RestartRange(network, problem, start, min(start + shard, length))
        index = network, problem, slice(span.start, span.stop)
        codes = np.where(steps[index] < steps.max(), STATUS_CODES[Status.SETTLED], STATUS_CODES[Status.FINISHED])
        solution = None if np.isnan(best_costs[index]).all() else np.ones(2)
        arrays = costs[index], best_costs[index], codes, steps[index], None
        summary = JobSummary(*arrays, solution, steps[index].sum() / 1000, "xla", True)
        for entry in summarize_restarts(layout, PROBLEM, np.float64, [span], summary):
            collector.add_entry(json.loads(json.dumps(entry)))
    return collector.build_table({}, {})


def make_scaling_table(success_counts, sizes, lengths=(10, 20, 40), **options):
    """`success_counts`, out of 20 restarts, has the axes (network, problem, run length)."""
    costs = np.where(np.arange(20) < np.array(success_counts)[..., None], 1, 2).reshape(
        *np.shape(success_counts)[:2], -1
    )
    grid = {"steps": list(lengths)}
    return make_table(costs, steps=np.repeat(lengths, 20), grid=grid, reference=1, sizes=sizes, **options)
