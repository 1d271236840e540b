"""`complete` on local processes and on a Dask cluster."""

import pytest
from numpy.testing import assert_array_equal

from rankfill import complete
from tests.dask_cluster import start_local_cluster
from tests.support import make_low_rank_problem


@pytest.fixture(scope="module")
def incomplete():
    return make_low_rank_problem(200, 8, 2, 0.8, noise=0.2)[1]


@pytest.fixture(scope="module")
def serial_result(incomplete):
    return complete(incomplete, time=True).filled()


def test_complete_with_two_jobs_matches_serial_result(incomplete, serial_result):
    assert_array_equal(complete(incomplete, time=True, jobs=2).filled(), serial_result)


def test_complete_on_dask_cluster_matches_serial_result(incomplete, serial_result):
    with start_local_cluster() as cluster:
        initial_task_count = cluster.scheduler.n_tasks
        result = complete(incomplete, time=True, scheduler=cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > initial_task_count
    assert_array_equal(result.filled(), serial_result)
