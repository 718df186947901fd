import pytest

from jaxnet.studies.shards import SeriesGroup


@pytest.fixture
def recorded_jobs(monkeypatch):
    """The list of the jobs that studies run during the test."""
    jobs, create_jobs = [], SeriesGroup.create_jobs

    def record_jobs(*arguments):
        jobs.extend(created := create_jobs(*arguments))
        return created

    monkeypatch.setattr(SeriesGroup, "create_jobs", record_jobs)
    return jobs
