"""The "gradsync" backend of torch.distributed, on three ranks."""

import os
import signal
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from ranks import main, raises
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_support import (
    DEVICE,
    RANK,
    SIZE,
    batch,
    gradients,
    init_process_group,
    mean_gradients,
    mlp,
)

import gradsync.torch

RANKS = range(SIZE)


def of(rank: int, *shape: int) -> torch.Tensor:
    return batch(*(shape or (2, 3)), rank=rank)


def squares(model: Any, rank: int) -> torch.Tensor:
    return model(of(rank, 3, 4)).square().sum()


def case_all_reduce() -> None:
    everyone = torch.stack([of(rank) for rank in RANKS])
    for op, expected in (
        (dist.ReduceOp.SUM, everyone.sum(0)),
        (dist.ReduceOp.AVG, everyone.mean(0)),
        (dist.ReduceOp.MIN, everyone.amin(0)),
        (dist.ReduceOp.MAX, everyone.amax(0)),
    ):
        for tensor in (of(RANK), of(RANK).t().contiguous().t(), of(RANK).requires_grad_()):
            dist.all_reduce(tensor, op)
            assert_close(tensor, expected)
    dist.all_reduce(torch.empty(0, device=DEVICE))


def case_every_dtype() -> None:
    for name in [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float64",
        "complex64",
    ]:
        values = [torch.tensor(rank, device=DEVICE).to(getattr(torch, name)) for rank in RANKS]
        total, copy = values[RANK].clone(), values[RANK].clone()
        dist.all_reduce(total)
        dist.broadcast(copy, 1)
        assert_close([total, copy], [sum(values[1:], values[0]), values[1]])


def case_reduce_gather_and_scatter() -> None:
    everyone, root = [of(rank) for rank in RANKS], RANK == 1
    tensor = of(RANK)
    dist.reduce(tensor, 1)
    assert_close(tensor, sum(everyone) if root else of(RANK))
    parts = [torch.zeros(3, 2, device=DEVICE).t() for _ in RANKS]
    dist.gather(of(RANK), parts if root else None, 1)
    assert not root or all(map(torch.equal, parts, everyone))
    dist.scatter(tensor, everyone if root else None, 1)
    assert_close(tensor, of(RANK))
    dist.all_gather(parts, of(RANK))
    assert_close(parts, everyone)
    dist.reduce_scatter(tensor, everyone)
    assert_close(tensor, SIZE * of(RANK))


def case_whole_tensors() -> None:
    whole, part = torch.zeros(2 * SIZE, 3, device=DEVICE), torch.zeros(2, 3, device=DEVICE)
    dist.all_gather_into_tensor(whole, of(RANK))
    dist.reduce_scatter_tensor(part, whole)
    assert_close([whole, part], [torch.cat([of(rank) for rank in RANKS]), SIZE * of(RANK)])


def case_all_to_all() -> None:
    def sent(source: int, target: int) -> torch.Tensor:
        return batch(source + target, 2, step=target, rank=source).to(torch.complex64)

    inputs, expected = [sent(RANK, rank) for rank in RANKS], [sent(rank, RANK) for rank in RANKS]
    outputs = [torch.zeros_like(tensor) for tensor in expected]
    dist.all_to_all(outputs, inputs)
    assert_close(outputs, expected)
    whole, rows = torch.cat(inputs), [RANK + rank for rank in RANKS]
    dist.all_to_all_single(whole, whole, rows, rows)
    assert_close(whole, torch.cat(expected))
    even = torch.empty(SIZE, dtype=torch.int16, device=DEVICE)
    dist.all_to_all_single(even, torch.full_like(even, RANK))
    assert even.tolist() == list(RANKS)
    with raises("cannot split"):
        dist.all_to_all_single(even.new_empty(SIZE + 1), even)


def case_objects() -> None:
    gathered: list[Any] = [None] * SIZE
    dist.all_gather_object(gathered, "x" * RANK)
    assert gathered == ["x" * rank for rank in RANKS]
    received = [None]
    dist.scatter_object_list(received, gathered, 1)
    assert received == ["x" * RANK]


def case_work_is_asynchronous() -> None:
    other, tensor = dist.new_group(), torch.ones(3)
    if RANK == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
    dist.barrier(other)
    if RANK != 0:
        work = dist.all_reduce(tensor, async_op=True)
    assert work.get_future().then(lambda done: done.value()[0] + 1).wait().eq(SIZE + 1).all()
    assert work.wait() and work.is_completed()


def case_new_group() -> None:
    group, tensor = dist.new_group([0, SIZE - 1]), of(RANK)
    if RANK in (0, SIZE - 1):
        assert dist.get_backend(group) == "gradsync"
        dist.broadcast(tensor, SIZE - 1, group)
        assert_close(tensor, of(SIZE - 1))
        dist.destroy_process_group(group)


def case_refusals_leave_the_group_working() -> None:
    tensor = of(RANK)
    with raises("does not support send.*new_group"):
        dist.send(tensor, (RANK + 1) % SIZE)
    with raises("ReduceOp.PRODUCT"):
        dist.all_reduce(tensor, dist.ReduceOp.PRODUCT)
    with raises("torch.bool by AVG"):
        dist.all_reduce(tensor.bool(), dist.ReduceOp.AVG)
    with raises("sparse"):
        dist.all_reduce(tensor.to_sparse())
    with raises(r"\[6\] elements, but needs"):
        dist.all_gather_into_tensor(tensor, tensor)
    dist.barrier()


def case_mismatches_are_named() -> None:
    group = dist.new_group()
    with raises("rank 1.*I32|I32.*rank 1"):
        dist.all_reduce(of(RANK).int() if RANK == 1 else of(RANK), group=group)
        dist.barrier(group)


def case_a_failed_call_leaves_no_copy_behind() -> None:
    group, whole = dist.new_group(), torch.ones(2 * SIZE, device=DEVICE)
    dist.all_reduce(whole, group=group)
    assert whole.eq(SIZE).all()
    dist.barrier()
    group.abort()
    with raises("aborted"):
        dist.all_gather_into_tensor(whole, torch.ones(2, device=DEVICE), group)
    assert whole.zero_().eq(0).all()


def case_a_late_rank_is_named() -> None:
    group = dist.new_group(timeout=timedelta(seconds=5))
    if RANK != 1:
        with raises("waiting for rank 1"):
            dist.barrier(group)
    dist.barrier()


def case_ddp() -> None:
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        model = DistributedDataParallel(mlp(), bucket_cap_mb=1e-5, **options)
        for _ in range(3):
            model.zero_grad()
            squares(model, RANK).backward()
            assert_close(gradients(model), mean_gradients(mlp(), squares))


def case_ctrl_c_in_ddp() -> None:
    model = DistributedDataParallel(mlp().cpu(), process_group=dist.new_group())
    loss = model(torch.ones(4)).sum()
    dist.barrier()
    if RANK == 0:
        # Any thread may get a signal, and the timer's own does here.
        threading.Timer(0.5, signal.raise_signal, (signal.SIGINT,)).start()
        with raises("", KeyboardInterrupt):
            loss.backward()
    dist.barrier()
    if RANK != 0:
        with raises("rank 0 aborted the group: KeyboardInterrupt"):
            loss.backward()


def case_fsdp2_and_its_checkpoint() -> None:
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = mlp(), init_device_mesh(DEVICE.type, (SIZE,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    squares(model, RANK).backward()
    assert_close([grad.full_tensor() for grad in gradients(model)], mean_gradients(mlp(), squares))
    directory = os.path.join(os.environ["GRADSYNC_TEST_DIRECTORY"], "checkpoint")
    checkpoint.save(model.state_dict(), checkpoint_id=directory)
    loaded = {key: torch.zeros_like(value) for key, value in mlp().state_dict().items()}
    checkpoint.load(loaded, checkpoint_id=directory)
    assert_close(loaded, mlp().state_dict())


def case_data_parallel_joins_through_it() -> None:
    model = gradsync.torch.DataParallel(mlp())
    for _ in torch.utils.data.DataLoader(range(1), num_workers=1):
        squares(model, RANK).backward()
    assert_close(gradients(model), mean_gradients(mlp(), squares))


def case_destroying_and_starting_again() -> None:
    """The new group is left open, with work queued, for the interpreter's exit."""
    dist.destroy_process_group()
    init_process_group("gradsync")
    case_all_reduce()
    dist.all_reduce(torch.ones(1 << 20), async_op=True)


if __name__ == "__main__":
    init_process_group("gradsync", timeout=timedelta(seconds=120))
    main(globals())
