"""Map a function over jobs: in this process, on local processes, or on a Dask cluster."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import starmap
from typing import Any

from kernels.data.validation import check_integer

type Mapper = Callable[[Callable[..., Any], Iterable[tuple[Any, ...]]], Iterable[Any]]


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Block SIGINT on this thread. The processes that it starts meanwhile keep the signal blocked."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def _connect_to_dask(scheduler: str) -> Iterator[None]:
    """Make the cluster at the address `scheduler` joblib's backend."""
    from joblib import parallel_config

    try:
        from distributed import Client
    except ImportError:
        raise ImportError('scheduler requires Dask: pip install "dask[distributed]"') from None
    with Client(scheduler), parallel_config("dask"):
        yield


@contextmanager
def _open_joblib_pool(jobs: int | None, scheduler: str | None) -> Iterator[Mapper]:
    from joblib import Parallel, delayed
    from joblib.parallel import LokyBackend, get_active_backend

    with ExitStack() as stack:
        if scheduler is not None:
            stack.enter_context(_connect_to_dask(scheduler))
            jobs = -1
        backend, _ = get_active_backend()
        return_as = "generator" if backend.supports_return_generator and scheduler is None else "list"
        # Arrays are copied: read-only memory maps would require another specialization of every kernel.
        parallel = Parallel(jobs, max_nbytes=None, return_as=return_as)

        def map_jobs(function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> Iterable[Any]:
            return parallel(starmap(delayed(function), arguments))

        if isinstance(backend, LokyBackend) and hasattr(signal, "pthread_sigmask"):
            # Ctrl-C also reaches the workers, and one that is starting would print a traceback. So they
            # start with SIGINT blocked, and joblib terminates them. Entering the context first starts
            # joblib's resource tracker, which would unblock the signal.
            stack.enter_context(parallel)
            yield _block_interrupts()(map_jobs)
        else:
            yield map_jobs


@contextmanager
def open_worker_pool(jobs: int | None = None, scheduler: str | None = None) -> Iterator[Mapper]:
    """Yield a ``starmap`` that runs through joblib, on `jobs` processes or at a Dask `scheduler` address.

    As in scikit-learn, ``jobs=-1`` means all cores and -2 all but one. None means 1, unless
    ``joblib.parallel_config`` sets ``n_jobs``; that context also selects the backend.
    """
    if jobs is not None and check_integer("jobs", jobs, -sys.maxsize) == 0:
        raise ValueError("jobs must be positive, negative (-1 for all cores) or None, got 0")
    if jobs is None and "joblib" not in sys.modules:  # No parallel_config is active, so skip the import.
        jobs = 1
    if jobs == 1 and scheduler is None:
        yield starmap
        return
    with _open_joblib_pool(jobs, scheduler) as mapper:
        yield mapper
