"""The package without PyTorch, on two ranks."""

import array
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from ranks import main, raises

import gradsync

RANK = int(os.environ["RANK"])


def case_importing_loads_neither_torch_nor_nvidia() -> None:
    grads, values = gradsync.Reducer(gradsync.Group()), array.array("f", [RANK, 4])
    grads.add("w", values)
    grads.commit()
    grads.finish()
    assert list(values) == [0.5, 4]
    with open("/proc/self/maps") as maps:
        loaded = maps.read()
    assert "libgradsync.so" in loaded and not {"torch", "numpy"} & set(sys.modules)
    assert not [name for name in ("libcud", "libnccl", "libcublas") if name in loaded]


def case_scalars() -> None:
    with gradsync.Group() as group:
        assert (group.rank, group.local_rank, group.num_workers) == (RANK, RANK, 2)
        assert group.all_reduce_scalars([RANK, 4]) == [0.5, 4]
        assert group.all_reduce_scalars([RANK + 1], " SUM") == [3]  # type: ignore[arg-type]
        with raises("op is 'mean'; it must be one of average, sum"):
            group.all_reduce_scalars([1], "mean")  # type: ignore[arg-type]
        with raises("timeout_s is -1", gradsync.Refused):
            group.set_timeout(-1)
    group.close()
    with raises("closed"):
        group.barrier()


def case_failures_carry_the_message_and_status() -> None:
    with gradsync.Group() as group:
        try:
            group.all_reduce_scalars([1], "min" if RANK else "max")
            group.barrier()
        except gradsync.GroupFailed as error:
            assert error.status == "MISMATCH" and "rank 1" in str(error), error
        else:
            raise AssertionError("no error")


def interrupt_soon() -> None:
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()


def while_rank_1_stays_away(wait: Callable[[gradsync.Group], None]) -> None:
    with gradsync.Group() as group, gradsync.Group() as other:
        other.barrier()
        if RANK == 0:
            wait(group)
        other.barrier()
        with raises("rank 0"):
            group.barrier()


def case_ctrl_c_ends_a_wait() -> None:
    def wait(group: gradsync.Group) -> None:
        with raises("", KeyboardInterrupt):
            interrupt_soon()
            group.barrier()

    while_rank_1_stays_away(wait)


def case_ctrl_c_ends_a_step_of_a_part() -> None:
    with gradsync.Group() as group, gradsync.Group() as other:
        grads = gradsync.Reducer(group.split(0))
        grads.add("w", array.array("f", [1]))
        grads.commit()
        other.barrier()
        if RANK == 0:
            with raises("", KeyboardInterrupt):
                interrupt_soon()
                grads.finish()
        other.barrier()
        with raises("rank 0", gradsync.GroupFailed):
            group.barrier()
        assert group.status() == "ABORTED"


def case_related_groups_share_a_lock() -> None:
    """So do the groups that a model_group joins. A handler may use any other group."""
    group, model, other = gradsync.Group(), gradsync.Group.local(), gradsync.Group()
    part = group.split(RANK)
    grads = gradsync.Reducer(part, model_group=model, measure_norm=True)
    calls = [part.barrier, grads.commit, model.barrier]

    def handler(*_: object) -> None:
        while calls:
            with raises("a related one is in a call already", gradsync.Refused):
                calls.pop()()
        other.barrier()

    signal.signal(signal.SIGALRM, handler)
    if RANK == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    else:
        time.sleep(1)
        other.barrier()
    group.barrier()
    assert len(calls) == (3 if RANK else 0)


def case_another_thread_can_abort() -> None:
    def wait(group: gradsync.Group) -> None:
        threading.Timer(0.3, group.abort, ("enough",)).start()
        with raises("enough"):
            group.barrier()

    while_rank_1_stays_away(wait)


def case_a_handler_that_returns_leaves_the_wait_alone() -> None:
    with gradsync.Group() as group:
        seen = []

        def handler(*_: object) -> None:
            with raises("in a call already"):
                group.barrier()
            seen.append(group.rank)

        signal.signal(signal.SIGALRM, handler)
        if RANK == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            time.sleep(1.5)
        group.barrier()
        assert seen == ([] if RANK else [0])


def case_a_forked_child_exits_cleanly() -> None:
    with gradsync.Group() as group:
        if (child := os.fork()) == 0:
            with raises("fork"):
                group.barrier()
            sys.exit(7)  # runs the exit handlers, and leaves the `with`
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert group.all_reduce_scalars([RANK]) == [0.5]


def case_ctrl_c_ends_joining() -> None:
    """This comes last, since it leaves the ranks with different counts of groups."""
    if RANK == 0:
        with raises("", KeyboardInterrupt):
            interrupt_soon()
            gradsync.Group()


if __name__ == "__main__":
    main(globals())
