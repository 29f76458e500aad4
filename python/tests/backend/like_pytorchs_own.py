"""What programs expect of a backend because Gloo and NCCL do it."""

import os
import time
import unittest.mock
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from ranks import raises, skip_if
from torch.testing import assert_close
from torch_support import (
    DEVICE,
    PEER_BACKEND,
    RANK,
    SIZE,
    batch,
    gradients,
    init_process_group,
    mean_gradients,
    mlp,
)

import gradsync.torch._backend


def case_integers_are_averaged() -> None:
    for dtype in (torch.int8, torch.int64):
        tensor = torch.tensor([100 + RANK, RANK // 2, -(RANK // 2) - 3], dtype=dtype, device=DEVICE)
        part = torch.empty(1, dtype=dtype, device=DEVICE)
        dist.reduce_scatter_tensor(part, tensor, dist.ReduceOp.AVG)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        assert tensor.tolist() == [101, 0, -3] and part.item() == tensor[RANK].item()


def case_a_callback_may_wait() -> None:
    """Rank 0's callback runs on the group's thread, since the others come only afterwards."""
    other, (first, second, third) = dist.new_group(), torch.ones(3, 2).unbind()
    queued: Any = None

    def callback(done: object) -> None:
        dist.all_reduce(second, async_op=True).get_future().wait()
        if RANK == 0:
            queued.wait()

    if RANK != 0:
        dist.barrier(other)
    future = dist.all_reduce(first, async_op=True).get_future().then(callback)
    if RANK == 0:
        queued = dist.all_reduce(third, dist.ReduceOp.MAX, async_op=True)
        dist.barrier(other)
    future.wait()
    if RANK != 0:
        dist.all_reduce(third, dist.ReduceOp.MAX)
    assert [first[0], second[0], third[0]] == [SIZE, SIZE, 1]


def case_powersgd() -> None:
    """The ranks have one row between them, so the gradients have rank 1 and lose nothing."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    skip_if(DEVICE.type == "cuda", "the hook waits for its futures only with CPU tensors")
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 16)

    def loss(module: torch.nn.Module, rank: int) -> torch.Tensor:
        return module(batch(1, 16, rank=0)).square().sum() * (rank + 1)

    expected, model = mean_gradients(layer, loss), torch.nn.parallel.DistributedDataParallel(layer)
    model.register_comm_hook(power.PowerSGDState(None, 1, 2), power.powerSGD_hook)
    for _ in range(4):
        model.zero_grad()
        loss(model, RANK).backward()
        assert_close(gradients(model), expected, atol=1e-4, rtol=1e-4)


def case_checkpoints_in_the_background_and_from_rank_0() -> None:
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    directory = os.path.join(os.environ["GRADSYNC_TEST_DIRECTORY"], "background")
    checkpoint.async_save(mlp().cpu().state_dict(), checkpoint_id=directory).result()
    loaded = {key: torch.zeros_like(value) for key, value in mlp().state_dict().items()}
    checkpoint.load(loaded, checkpoint_id=directory)
    model = mlp().apply(lambda module: [torch.nn.init.zeros_(p) for p in module.parameters()])
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, loaded if RANK == 0 else {}, options=options)
    assert_close(model.state_dict(), mlp().state_dict())


def case_a_timeout_can_change() -> None:
    skip_if(not hasattr(dist, "set_timeout"), "this PyTorch sets only its own backends' timeouts")
    group, other, short = dist.new_group(), dist.new_group(), timedelta(seconds=0.5)
    if RANK == 0:
        dist.set_timeout(short, group)
        with raises("timed out after 0.5 s waiting for rank"):
            dist.all_reduce(torch.ones(1), group=group)
        with raises("timed out after 0.5 s waiting for rank"):
            dist.barrier(other, timeout=short)
    dist.barrier()


def case_a_wait_with_a_timeout_blocks() -> None:
    group, tensor = dist.new_group(), torch.ones(2, device=DEVICE)
    dist.all_reduce(tensor, group=group)
    dist.barrier(group)
    dist.barrier()
    if RANK == 0:
        with raises("not complete after 0.3 s"):
            dist.all_reduce(tensor, group=group, async_op=True).wait(timedelta(seconds=0.3))
    dist.barrier()


def case_collectives_show_in_the_profiler() -> None:
    complete = torch.futures.Future.set_result

    def complete_late(future: Any, result: Any) -> None:
        time.sleep(0.05)
        complete(future, result)

    with (
        unittest.mock.patch.object(torch.futures.Future, "set_result", complete_late),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        dist.all_reduce(torch.ones(1))
        work = dist.broadcast(torch.ones(1), 0, async_op=True)
        work.wait()
        assert work.get_future().done()  # or its event would end while the profiler stops
    assert {"gradsync:all_reduce", "gradsync:broadcast"} <= {e.name for e in profile.events()}


def case_another_backend_sends_beside_it() -> None:
    pipeline, tensor = dist.new_group([0, 1], backend=PEER_BACKEND), batch(3)
    if RANK == 0:
        dist.send(tensor, 1, pipeline)
    elif RANK == 1:
        dist.recv(tensor, 0, pipeline)
    dist.all_reduce(tensor)
    assert_close(tensor, 2 * batch(3, rank=0) + batch(3, rank=2))


def case_a_store_may_hold_a_failed_attempt() -> None:
    """As after torchrun has restarted a job of which only some ranks had come."""
    store = dist.FileStore(os.path.join(os.environ["GRADSYNC_TEST_DIRECTORY"], "restarts"), -1)
    for early in (0, 1):
        if early == RANK:
            with raises("timed out"):
                gradsync.torch._backend.ProcessGroup(store, RANK, SIZE, timedelta(seconds=0.1))
        dist.barrier()
    time.sleep(0.1 * (RANK == 1))  # rank 0 finds this rank's old key first
    group = gradsync.torch._backend.ProcessGroup(store, RANK, SIZE, timedelta(seconds=20))
    assert group.allreduce([torch.ones(1)]).result()[0].item() == SIZE
    group.shutdown()


def case_device_id_chooses_the_gpu_across_machines() -> None:
    skip_if(torch.cuda.device_count() < SIZE or DEVICE.type != "cuda", "it needs a GPU a rank")
    with unittest.mock.patch("socket.gethostname", return_value=f"host{RANK}"):
        group = dist.new_group(device_id=DEVICE)
    with torch.cuda.device(0):
        dist.barrier(group)
    tensor = torch.ones(1, device=DEVICE)
    dist.all_reduce(tensor, group=group)
    assert tensor.item() == SIZE
    dist.destroy_process_group(group)


def case_a_failed_collective_does_not_reach_the_weights() -> None:
    skip_if(DEVICE.type != "cuda", "on the CPU, the wait itself raises")
    dist.destroy_process_group()  # earlier cases have left failed groups
    init_process_group("gradsync", timeout=timedelta(seconds=120))
    group, weights = dist.new_group(), torch.zeros(2, device=DEVICE, requires_grad=True)
    optimizer, weights.grad = torch.optim.SGD([weights], lr=1), torch.ones(2, device=DEVICE)
    dist.all_reduce(weights.grad, group=group)
    optimizer.step()
    signal = dist.new_group()
    if RANK != 1:
        dist.all_reduce(weights.grad, group=group)
    signal.allreduce([torch.ones(1)]).wait()
    if RANK == 1:
        group.abort()
    else:
        for _ in range(2):
            with raises("aborted"):
                optimizer.step()
    dist.destroy_process_group(group)
    assert weights.tolist() == [-SIZE, -SIZE]


def case_reduce_scatter_copies_nothing() -> None:
    """FSDP2 gives it a flat input and an output of its own."""
    whole, part = torch.ones(2 * SIZE, device=DEVICE), torch.empty(2, device=DEVICE)
    with unittest.mock.patch.object(torch.Tensor, "copy_", side_effect=AssertionError("a copy")):
        dist.reduce_scatter_tensor(part, whole)
    assert part.eq(SIZE).all() and whole.eq(1).all()
    dist.reduce_scatter_tensor(whole[2 * RANK : 2 * RANK + 2], whole)
    assert whole[2 * RANK] == SIZE
