"""A local Dask cluster for tests."""

from distributed import LocalCluster


def start_local_cluster():
    """Start two single-threaded workers. Every socket is on the loopback interface."""
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
