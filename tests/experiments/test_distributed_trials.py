"""An experiment's trials on local processes and on a Dask cluster."""

import pandas as pd
import pytest

import schatten_noise
from tests.dask_cluster import start_local_cluster


def run_experiment(output_directory, *options):
    """Run the quick version of one experiment, and return its table."""
    schatten_noise.main(["--quick", "--out", str(output_directory), *options])
    return pd.read_csv(output_directory / "schatten_noise.csv")


@pytest.fixture(scope="module")
def serial_table(tmp_path_factory):
    return run_experiment(tmp_path_factory.mktemp("serial"))


def test_experiment_with_two_jobs_matches_serial_table(serial_table, tmp_path):
    assert run_experiment(tmp_path, "--jobs", "2").equals(serial_table)


def test_experiment_on_dask_cluster_matches_serial_table(serial_table, tmp_path):
    with start_local_cluster() as cluster:
        initial_task_count = cluster.scheduler.n_tasks
        table = run_experiment(tmp_path, "--scheduler", cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > initial_task_count
    assert table.equals(serial_table)
