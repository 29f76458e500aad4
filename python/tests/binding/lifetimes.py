"""Memory stays for as long as the library or the program may touch it, and no longer."""

import gc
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
