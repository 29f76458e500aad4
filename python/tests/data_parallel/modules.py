"""Which parameters and buffers the wrapper follows, and how it joins."""

import gc
import weakref
from typing import Any

import torch
import torch.distributed as dist
from ranks import raises
from torch import nn
from torch.testing import assert_close
from torch_support import (
    DEVICE,
    PEER_BACKEND,
    RANK,
    batch,
    gradients,
    init_process_group,
    mlp,
)

from data_parallel.support import Custom, check_steps, squares, wrap
from gradsync.torch import DataParallel


def case_construction_and_state_dict() -> None:
    module = mlp()
    module[0].bias.data.fill_(RANK + 5).requires_grad_(False)
    model = DataParallel(module, find_unused_parameters=True, bucket_cap_mb=1, wire="F32")
    assert model.module is module and module[0].bias.eq(5).all()
    assert list(model.state_dict()) == [f"module.{key}" for key in module.state_dict()]
    assert (model.group.rank, model.group.num_workers) == (RANK, 2)
    check_steps(model)


def case_device_ids_moves_nested_inputs() -> None:
    model = wrap(Custom(lambda m, inputs: m.first(inputs["x"][0])), device_ids=[DEVICE])
    assert_close(model({"x": [batch(3, 4).cpu()]}), model.module.first(batch(3, 4)))


def case_unused_parameters() -> None:
    model = wrap(Custom(lambda m, x, rank: m.second(m.first(x)) if rank else m.first(x)))
    check_steps(model, lambda m, rank: m(batch(3, 4, rank=rank), rank).sum())
    assert model.module.last.weight.grad is None


def case_tied_parameters() -> None:
    module = mlp()
    module[2].weight = module[0].weight
    check_steps(wrap(module))


def case_gradients_that_share_memory() -> None:
    def forward(m: Any, x: torch.Tensor) -> torch.Tensor:
        return (m.first.weight.view(16) + m.second.weight.view(16)) * x

    check_steps(wrap(Custom(forward)), lambda m, rank: m(batch(16, rank=rank)).sum())
    model = wrap(Custom(forward), clip_norm=1)
    model(batch(16)).sum().backward()
    assert_close(model.module.first.weight.grad.norm().item(), 0.5**0.5, rtol=1e-5, atol=0)


def case_parameters_change() -> None:
    module = mlp()
    module[0].requires_grad_(False)
    model = wrap(module)
    check_steps(model)
    module[0].requires_grad_(True)
    module[2].requires_grad_(False)
    check_steps(model)
    module.append(nn.Linear(2, 2).to(DEVICE))
    module[4].bias.data.fill_(RANK)
    model(batch(3, 4))
    assert module[4].bias.eq(0).all()
    check_steps(model)
    model.double()
    check_steps(model, lambda m, rank: m(batch(3, 4, rank=rank).double()).sum())


def case_unfreezing_on_one_rank_is_refused() -> None:
    module = mlp()
    module[0].requires_grad_(False)
    model = wrap(module)
    module[0].requires_grad_(RANK == 1)
    with raises("commit"):
        squares(model, RANK).backward()


def case_channels_last() -> None:
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 1))
    model = wrap(module.to(DEVICE, memory_format=torch.channels_last))
    check_steps(model, lambda m, rank: m(batch(2, 3, 4, 4, rank=rank)).square().sum())
    assert module[0].weight.grad.is_contiguous(memory_format=torch.channels_last)


def case_mixed_dtypes() -> None:
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64
    module = Custom(lambda m, x: sum((p * x).real.sum().float() for p in m.mixed))
    module.mixed = nn.ParameterList(torch.ones(3, dtype=dtype, device=DEVICE) for dtype in dtypes)
    check_steps(wrap(module), lambda m, rank: m(rank + 1.0))


def case_zero_grad_frees_the_gradients() -> None:
    model = wrap(mlp())
    check_steps(model)
    references = [weakref.ref(grad) for grad in gradients(model)]
    model.zero_grad()
    assert [reference() for reference in references] == [None] * 6


def case_data_loader_workers() -> None:
    model = wrap(mlp())
    for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
        check_steps(model)


def case_a_dropped_wrapper_lets_go() -> None:
    module = mlp()
    check_steps(wrap(module))
    gc.collect()
    assert not module[0].weight._backward_hooks
    check_steps(wrap(module))


def case_buffers_are_ddps() -> None:
    """This also joins through torch's process group."""
    init_process_group(PEER_BACKEND)
    states = []
    for wrapper in (nn.parallel.DistributedDataParallel, DataParallel):
        model = wrapper(nn.Sequential(mlp(), nn.BatchNorm1d(2)).to(DEVICE))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad()
            with model.no_sync():
                model(batch(3, 4, step=step + 10))[0].sum().backward()
            model(batch(3, 4, step=step))[0].sum().backward()
            optimizer.step()
        states.append(model.state_dict())
    assert_close(*states)
    alone = [dist.new_group([rank]) for rank in range(2)][RANK]
    assert DataParallel(mlp(), process_group=alone).group.num_workers == 1
    dist.destroy_process_group()


def case_collectives_of_torch_come_first() -> None:
    """On a GPU, the calls that take no stream must not launch beside torch's communicator."""
    init_process_group(PEER_BACKEND)
    module, count = mlp(), torch.ones(1, device=DEVICE)
    module[0].requires_grad_(False)
    model = wrap(module)
    for _ in range(3):
        dist.all_reduce(count)
        assert model.group.all_reduce_scalars([1], "sum") == [2]
    module[0].requires_grad_(True)
    inputs = batch(3, 4)
    dist.all_reduce(count)
    model(inputs)
    check_steps(model)
    assert count.item() == 16
    dist.destroy_process_group()


def case_buffers_of_every_kind_come_from_rank_0() -> None:
    def buffers_of(rank: int) -> dict[str, torch.Tensor]:
        values = torch.arange(12.0, device=DEVICE) + rank
        return {
            "empty": values[:0].clone(),
            "transposed": values.clone().view(3, 4).t(),
            "flags": values % 2 == 0,
            "fills_a_batch": values.repeat(1 << (20 if rank >= 0 else 0)),
            "odd_bytes": values[:3].to(torch.int8),
            "counter": values[0].long(),
            "conjugate": (values * 1j).conj(),
            "with_gaps": values.clone()[::2],
        }

    module = mlp()
    for name, buffer in buffers_of(RANK).items():
        module.register_buffer(name, buffer)
    model = wrap(module)
    assert_close(dict(module.named_buffers()), buffers_of(0), rtol=0, atol=0)
    for _ in range(2):
        for name, buffer in buffers_of(-RANK - 2).items():
            module.register_buffer(name, buffer)
        squares(model, RANK).backward()
        assert_close(dict(module.named_buffers()), buffers_of(-2), rtol=0, atol=0)
