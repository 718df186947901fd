"""The planned search for networks that gain more from slower annealing than from more restarts."""

import abc
import math

from jaxnet.engine.jobs import Job
from jaxnet.engine.results import RestartResults
from jaxnet.solving.search.base import RoundAccumulator, SearchStrategy
from jaxnet.solving.tasks import SearchResult

_MIN_STEPS = 50
_MAX_STEPS = 10**7  # the resolution of a float32 schedule
_CALIBRATION_FRACTION = 0.04  # of the time limit, after which the step time is accurate enough to plan one long run
_FIRST_PHASE_FRACTION = 0.5  # of the time limit, past which a second network could do little
_FIRST_ROUND_FRACTION = 0.7  # of the remaining time, since one block gives a rough step time and no scoring time
_DEADLINE_FRACTION = 0.9  # of the remaining time, since a run that is cut short has not cooled


class AnnealingLengthSearch(SearchStrategy):
    """Runs rounds of increasing length.

    If a round may end the search, the length doubles, which is never far from the best length. Otherwise most of the
    time goes to one long run. A run of `task.sufficient_steps` ends the search, if that leaves half of the time to a
    second network.
    """

    @abc.abstractmethod
    def get_default_steps(self) -> float:
        """Return the length of the last round of a search without a time limit."""

    def get_first_steps(self) -> int:
        """Return the length of the first round of a search that may end early."""
        return _MIN_STEPS

    def split_round(self, job: Job) -> list[Job]:
        """Return the jobs that run in place of the round `job`, with the same total number of steps."""
        return [job]

    def may_end_early(self) -> bool:
        """Return whether the next round may find a solution that ends the search."""
        return self.task.options.target is not None

    def is_solved(self) -> bool:
        """Return whether the best solution so far is known to be optimal."""
        return False

    def recombine(self, results: RestartResults) -> None:
        """Offer to the collector any further solutions that can be built from the `results` of the longest round."""
        return

    def run(self, job: Job) -> SearchResult:
        problem, control, sufficient_steps = self.task.problem, self.control, self.task.sufficient_steps
        default_steps = self._get_last_steps()
        steps = _MIN_STEPS if control.time_limit else default_steps
        if self.may_end_early():
            steps = min(self.get_first_steps(), default_steps)
        if control.time_limit is None:
            control.work_planned = control.work_done + job.restarts * default_steps * (1 + self.may_end_early())
        elif problem.neuron_count * problem.work_per_neuron * _MIN_STEPS > 1e6 * control.time_limit:
            available = _FIRST_ROUND_FRACTION * control.seconds_left
            steps = self.clip_steps(steps, available, self.driver.measure_step_seconds(job))

        accumulator, longest_steps = RoundAccumulator(), 0
        while True:
            start_time = control.seconds
            for part in self.split_round(job._replace(steps=steps)):
                finished = self.driver.run(part)
                if part.steps >= longest_steps:
                    self.recombine(finished.results)
                longest_steps = max(longest_steps, part.steps)
                accumulator.add(finished)
                if control.should_stop():
                    break
            is_sufficient = steps >= sufficient_steps and control.completed_fraction < _FIRST_PHASE_FRACTION
            is_last = control.time_limit is None and steps >= self._get_last_steps()
            if control.should_stop() or is_sufficient or is_last or self.is_solved():
                return accumulator.build_result(longest_steps)
            if control.time_limit is None:
                steps = 2 * steps if self.may_end_early() else self._get_last_steps()
                continue
            step_seconds = max(control.seconds - start_time - control.reserved_seconds, 1e-9) / steps
            is_calibrating = control.completed_fraction < _CALIBRATION_FRACTION
            next_steps = 2 * steps if self.may_end_early() else 4 * steps if is_calibrating else math.inf
            if control.seconds + sufficient_steps * step_seconds < _FIRST_PHASE_FRACTION * control.time_limit:
                next_steps = min(next_steps, sufficient_steps)
            available = _DEADLINE_FRACTION * control.seconds_left
            steps = self.clip_steps(int(min(next_steps, _MAX_STEPS)), available, step_seconds)

    def _get_last_steps(self) -> int:
        return max(int(min(self.get_default_steps(), self.task.sufficient_steps)), _MIN_STEPS)
