"""Runs tasks in processes of their own: compilers work side by side, and a crash ends one task only."""

import multiprocessing
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool


def run_all[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], jobs: int, spoils: Callable[[Result], bool]
) -> Iterator[tuple[Task, Result | None]]:
    """Each task as it ends, with its result, or with None if its process died.

    A process is replaced after a result that `spoils` it. One job runs in this process.
    """
    if jobs == 1:
        yield from ((task, function(task)) for task in tasks)
        return
    # The server imports torch once for all, and unlike this process has not touched the GPU.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([getattr(function, "func", function).__module__])
    # A pool for each process, since a death breaks its whole pool.
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(ProcessPoolExecutor(1, context))

    def run_one(task: Task) -> tuple[Task, Result | None]:
        worker, result = idle.get(), None
        try:
            result = worker.submit(function, task).result()
        except BrokenProcessPool:
            pass
        finally:
            if result is None or spoils(result):
                worker.shutdown()
                worker = ProcessPoolExecutor(1, context)
            idle.put(worker)
        return task, result

    threads = ThreadPoolExecutor(jobs)
    try:
        for future in as_completed([threads.submit(run_one, task) for task in tasks]):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)
        for _ in range(jobs):
            idle.get().shutdown()
