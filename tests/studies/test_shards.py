"""Property tests of a study's shards: every restart runs once, and counts once in its own row."""

import collections
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet as jn
from jaxnet.core.tolerances import SuccessCriterion
from jaxnet.engine.jobs import RunOptions
from jaxnet.studies import shards
from jaxnet.studies.layout import RestartRange, StudyLayout, select_disjoint, subtract_ranges
from jaxnet.studies.statistics import CostSummary
from tests.helpers import make_euclidean_tsp

PROBLEMS = [make_euclidean_tsp(4), make_euclidean_tsp(4, 1), make_euclidean_tsp(5), make_euclidean_tsp(4, 2)]
RANGES = st.builds(
    lambda network, problem, start, length: RestartRange(network, problem, start, start + length),
    *(st.integers(0, 1), st.integers(0, 1), st.integers(0, 40), st.integers(1, 30)),
)


def list_restarts(ranges):
    return sorted((*span[:2], index) for span in ranges for index in range(span.start, span.stop))


@given(st.lists(RANGES, max_size=12), st.lists(RANGES, max_size=12), st.randoms(use_true_random=False))
def test_completed_and_remaining_ranges_partition_the_shards(journal, planned, rng):
    planned, completed = select_disjoint(planned), select_disjoint(journal)
    completed_restarts = list_restarts(completed)
    assert len(completed_restarts) == len(set(completed_restarts))
    assert all(any(span.overlaps(other) for other in completed) for span in journal)
    remaining = subtract_ranges(planned, completed)
    assert list_restarts(remaining) == sorted(set(list_restarts(planned)) - set(completed_restarts))
    resumed = journal + remaining
    rng.shuffle(resumed)
    assert select_disjoint(resumed) == sorted(completed + remaining)


@settings(max_examples=20)
@given(
    problem_count=st.integers(1, 4),
    grid=st.sampled_from(
        [{}, {"D": [1, 2, 3]}, {"scale": [1, 2]}, {"D": [1, 2], "steps": [7, 3]}, {"scale": [1, 2], "steps": [7, 3]}]
    ),
    restarts=st.integers(1, 20) | st.integers(200, 1200),
    repeats=st.integers(1, 3),
    min_shard_count=st.sampled_from([1, 3, 256]),
    journal=st.lists(RANGES, max_size=4),
)
def test_shards_run_each_restart_of_each_row_once(problem_count, grid, restarts, repeats, min_shard_count, journal):
    networks, problems = {"slf": jn.presets.slf_tsp()}, PROBLEMS[:problem_count]
    options = [RunOptions(np.dtype(np.float32))] * problem_count
    plan = shards.StudyPlan(networks, problems, options, grid, restarts, repeats, None if "steps" in grid else 10)
    names, signs = [problem.name for problem in problems], [problem.sign for problem in problems]
    layout = StudyLayout(list(networks), names, signs, [None] * problem_count, grid, restarts, repeats)
    rows, restart_indices = list(layout.iterate_rows()), collections.defaultdict(list)
    remaining = subtract_ranges(plan.periods, select_disjoint(journal))
    with mock.patch.object(shards, "_MIN_SHARD_COUNT", min_shard_count):
        tasks = plan.create_tasks(remaining) + plan.create_tasks(subtract_ranges(plan.periods, remaining))
    for task in tasks:
        for shard, job in zip(task, plan.series[task[0][0][:2]].create_jobs(task), strict=True):
            settings, offset = job.network.settings() | {"steps": job.steps}, 0
            for row, span in (part for restart_range in shard for part in layout.split_by_row(restart_range)):
                indices = slice(offset, offset := offset + span.stop - span.start)
                _, problem, point, _ = rows[row]
                assert job.instance.problem is problems[problem]
                for name, value in zip(layout.grid, point, strict=True):
                    assert np.all((job.swept[name][indices] if name in (job.swept or ()) else settings[name]) == value)
                restart_indices[row] += job.indices[indices].tolist()
    for row, (*_, repeat) in enumerate(rows):
        assert sorted(restart_indices[row]) == list(range(repeat * restarts, (repeat + 1) * restarts))


@given(st.lists(st.lists(st.sampled_from([0.0, 1e-16, -1e-16, 0.5, 1.0, np.nan]), min_size=1), min_size=1))
def test_success_count_is_independent_of_the_partition(partition):
    def create_criterion(costs):
        return SuccessCriterion(np.fmin.reduce(costs, initial=np.inf), 1e-15)

    costs = np.concatenate(partition)
    parts = [
        CostSummary.from_rows(np.array(part), np.array([0]), create_criterion(part), False)[0] for part in partition
    ]
    assert (
        CostSummary.merge(parts).count_successes(create_criterion(costs))
        == (costs < create_criterion(costs).cost + 0.1).sum()
    )
