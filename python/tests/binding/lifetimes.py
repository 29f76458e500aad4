"""Memory stays for as long as the library or the program may touch it, and no longer."""

import gc
import time
import unittest.mock
import weakref
from typing import Any

import torch
from ranks import raises
from torch_support import DEVICE, RANK, SIZE

import gradsync
from binding.support import (
    adopt,
    committed,
    join,
    mean,
    put,
    refused,
    same,
    values,
    zeros,
)


def watched(count: int) -> tuple[Any, Any]:
    """An array, and a weak reference to what owns its memory."""
    data = put(values(count))
    return data, weakref.ref(data.untyped_storage() if torch.is_tensor(data) else data)


def case_a_reducer_keeps_its_arrays() -> None:
    with join() as group:
        data, first = watched(4)
        grads = committed(group, data)
        data, second = watched(4)
        grads.finish()
        assert first() is not None
        grads.bind(0, data)
        del data
        assert first() is None and second() is not None
        grads.close()
        grads.close()
        assert second() is None
        with refused("the reducer is closed"):
            grads.finish()


def case_a_tensor_that_gets_other_data_leaves_its_memory() -> None:
    with join() as group:
        parameter = torch.nn.Parameter(torch.ones(4, device=DEVICE))
        storage, weights = weakref.ref(parameter.untyped_storage()), committed(group, parameter)
        parameter.data = torch.ones(4, device=DEVICE)
        weights.broadcast()
        assert storage() is not None


def case_a_gradient_that_was_dropped_is_refused() -> None:
    with join() as group:
        parameter = torch.nn.Parameter(torch.ones(4, device=DEVICE))
        (parameter * RANK).sum().backward()
        grads = committed(group, parameter.grad)
        gc.collect()
        grads.finish()
        parameter.grad = None
        (parameter * RANK).sum().backward()
        for call in (grads.finish, lambda: grads.ready(0), lambda: grads.absent(0)):
            with refused("set_to_none=False"):
                call()
        grads.bind(0, parameter.grad)
        grads.finish()
        same(parameter.grad, [(SIZE - 1) / 2] * 4)


def case_a_prefetch_keeps_an_array_that_is_replaced() -> None:
    with join() as group:
        data, reference = watched(4)
        weights = committed(group, data, sharded=True)
        del data
        weights.prefetch(0)
        weights.bind(0, zeros(4))
        assert reference() is not None
        weights.await_(0)
        assert reference() is None


def case_a_collected_reducer_goes_before_the_next_is_made() -> None:
    with join() as group:
        data, reference = watched(4)
        committed(group, data).finish()
        del data
        gradsync.Reducer(group)
        assert reference() is None


def case_a_group_may_go_before_its_reducers() -> None:
    data, reference = watched(4)
    grads = committed(join(), data)
    gc.collect()
    grads.finish()
    same(data, mean(4))
    del data
    grads.group.close()
    assert reference() is None
    for call in (grads.finish, grads.stats, grads.verdict, lambda: grads.bind(0, None)):
        with refused("the group is closed"):
            call()
    grads.close()
    data, reference = watched(4)
    committed(join(), data).finish()
    del data
    assert reference() is None


def case_allocated_memory() -> None:
    with join() as group:
        allocation = group.allocate(40)
        data = adopt(allocation.view())[2:8]
        same(data, [0] * 6)
        data[:] = put(values(6))
        grads = committed(group, data)
        grads.finish()
        same(data, mean(6))
        with refused("still has a view"):
            group.free(allocation)
        del data
        with refused("close the reducers"):
            group.free(allocation)
        grads.close()
        group.free(allocation)
        with refused("the allocation is closed"):
            allocation.view()
        group.free(group.allocate(0))


def case_views_outlast_their_group() -> None:
    with join() as group:
        data = adopt(group.allocate(16).view())
        data[:] = put(values(4))
        grads = committed(group, data, measure_norm=True)
        verdict = adopt(grads.verdict())
        grads.finish()
        norm = grads.result().norm
    del grads, group
    gc.collect()
    same(data, mean(4))
    same(verdict[1:2], [norm])


def case_a_group_leaves_with_its_last_view() -> None:
    group = gradsync.Group()
    view = group.allocate(16).view()
    if RANK == SIZE - 1:
        group.close()
        del view
    else:
        with raises("rank 2.* (left|destroyed)", gradsync.GroupFailed):
            group.barrier()
    gradsync.Group().barrier()


def case_a_tensor_whose_storage_moves_is_followed() -> None:
    with join() as group:
        tensor = torch.zeros(1000, device=DEVICE)
        grads, storage, others = committed(group, tensor), tensor.untyped_storage(), []
        for report in (lambda: None, lambda: grads.ready(0)):
            storage.resize_(0)
            others.append(torch.full((1000,), 7.0, device=DEVICE))  # it may take the old memory
            storage.resize_(4000)
            tensor.fill_(RANK)
            report()
            grads.finish()
            assert tensor.eq((SIZE - 1) / 2).all() and all(each.eq(7).all() for each in others)
        storage.resize_(0)
        with refused("no memory of its own"):
            grads.finish()


def case_the_others_see_a_rank_leave_though_its_memory_stays() -> None:
    with join() as witness:
        group = join()
        view = group.allocate(64).view()
        if RANK == 0:
            group.close()
        else:
            with raises("rank 0 left", gradsync.GroupFailed):
                group.barrier()
        witness.barrier()
        del view
        group.close()


def case_an_exception_closes_the_parts_too() -> None:
    with join() as witness:
        with raises("rank 0 left|out of data", RuntimeError), join() as group:
            part = group.split(0)
            if RANK == 0:
                raise RuntimeError("out of data")
            part.barrier()
        witness.barrier()


def case_recovery_does_not_count_a_dropped_reducer() -> None:
    with join() as group:
        cycle: list[Any] = [committed(group, zeros(4))]
        cycle.append(cycle)
        del cycle
        if RANK == 0:
            gc.collect()
        assert group.recover({}).lost == 0
        grads = committed(group, zeros(4), clip_norm=1)
        view = grads.verdict()
        grads.close()
        with refused("view of its verdict"):
            group.recover({})
        del view
        assert group.recover({}).lost == 0


def case_a_block_of_columns_is_no_shard() -> None:
    with join() as group:
        columns = gradsync.Shard(torch.ones(SIZE, 2, device=DEVICE), (SIZE, 2 * SIZE))
        with refused("a run of the flattened tensor"):
            group.checkpoint_save("unused", {"w": columns})


def case_ctrl_c_in_a_finaliser_is_not_lost() -> None:
    group = join()
    family = group._handle.family
    with (
        raises("", KeyboardInterrupt),
        unittest.mock.patch.object(family, "sweep", side_effect=KeyboardInterrupt),
    ):
        del group
        for _ in range(1500):
            time.sleep(0.01)
    family.sweep()
