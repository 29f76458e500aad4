"""The rest of DistributedDataParallel's surface."""

import copy
import datetime
import io
import time
from typing import Any

import torch
import torch.distributed as dist
from ranks import raises, skip_if
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_support import (
    DEVICE,
    PEER_BACKEND,
    RANK,
    batch,
    gradients,
    init_process_group,
    mean_gradients,
    mlp,
)

import gradsync
from data_parallel.support import check_steps, loss_of, sgd, squares, weights, wrap
from gradsync.torch import DataParallel


def with_batch_norm() -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(4).to(DEVICE), mlp())


def case_it_takes_ddps_arguments() -> None:
    for arguments, begins, stays in (
        ({"broadcast_buffers": None, "dim": 0, "check_reduction": False}, 0, 0),
        ({"broadcast_buffers": False, "static_graph": True}, RANK, RANK),
        ({"forward_sync_buffers": False, "skip_all_reduce_unused_params": True}, 0, RANK),
        ({"init_sync": False, "bucket_cap_mb_list": [1, 2]}, RANK, 0),
    ):
        module = mlp()
        module.register_buffer("own", torch.tensor(RANK, device=DEVICE))
        model = DataParallel(module, None, None, **arguments)
        assert module.own == begins
        module.own.fill_(RANK)
        squares(model, RANK).backward()
        assert module.own == stays
    assert isinstance(model, DistributedDataParallel)
    assert list(get_model_state_dict(model)) == list(module.state_dict())
    with raises("without a process group", gradsync.Refused):
        DataParallel(nn.SyncBatchNorm(2).to(DEVICE))


def case_copies_and_pickles() -> None:
    model = wrap(with_batch_norm())
    squares(model, RANK).backward()
    if RANK == 0:  # none of this is collective
        with torch.no_grad():
            squares(torch.optim.swa_utils.AveragedModel(model), 0)
    file = io.BytesIO()
    torch.save(model, file)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_close(weights(twin), weights(model))
        check_steps(twin)


class Packed(torch.Tensor):
    """A frozen, quantised weight, which offers nothing but detach."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes: torch.Tensor) -> Any:
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)
        made.codes = codes
        return made

    def __tensor_flatten__(self) -> Any:
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        assert function is torch.ops.aten.detach.default, function
        return Packed(args[0].codes)


def case_frozen_tensors_of_any_kind() -> None:
    module, codes = mlp(), torch.full((3,), RANK + 1, dtype=torch.int8, device=DEVICE)
    module.packed = nn.Parameter(Packed(codes), requires_grad=False)
    module.sparse = nn.Parameter(torch.eye(2 + RANK)[:2, :2].mul(RANK + 1).to_sparse(), False)
    module.own = nn.Parameter(torch.full((1 + RANK,), float(RANK), device=DEVICE))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["own"])
    model = wrap(module)
    assert codes.tolist() == [1] * 3 and module.sparse.to_dense().equal(torch.eye(2))
    (squares(model, RANK) + module.own.square().sum()).backward()
    assert module.own.grad.tolist() == [2 * RANK] * (1 + RANK)
    assert_close(gradients(module[0]), mean_gradients(mlp(), squares)[:2])


def case_compare_names_a_parameter_that_differs() -> None:
    model = wrap(mlp())
    assert model.compare()
    model.module[2].bias.data[0] += RANK
    assert '"2.bias"' in model.compare().difference


def case_stock_hooks_become_wires() -> None:
    for hook, dtype in (
        (default_hooks.allreduce_hook, torch.float32),
        (default_hooks.bf16_compress_hook, torch.bfloat16),
        (default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook), torch.bfloat16),
        (default_hooks.fp16_compress_hook, torch.float16),
    ):
        model = wrap(mlp())
        model.register_comm_hook(None, hook)
        check_steps(model, rtol=2e-2, atol=2e-2)
        assert model.stats().payload_bytes == 3 * 50 * dtype.itemsize
    model = wrap(nn.Linear(64, 64).to(DEVICE))
    with raises("the communication hook builtins.print is not supported", gradsync.Refused):
        model.register_comm_hook(None, print)
    with raises("hook for buffers is not supported", gradsync.Refused):
        model._register_buffer_comm_hook(None, print)
    state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for rank in (16, 16, 1):
        model.zero_grad()
        model(batch(8, 64)).square().sum().backward()
        assert torch.linalg.matrix_rank(model.module.weight.grad, rtol=1e-4) == rank


def train_unevenly(model: Any, context: Any) -> dict[str, torch.Tensor]:
    optimizer = sgd(model)
    with context:
        for number in range(1 + 2 * RANK):
            optimizer.zero_grad()
            with model.no_sync():
                loss_of(model, number + 10).backward()
            loss_of(model, number).backward()
            optimizer.step()
    return model.state_dict()


def case_join_is_ddps() -> None:
    own = {}
    for divides in (True, False):
        model = wrap(with_batch_norm())
        own[divides] = train_unevenly(model, model.join(divides))
    with raises("exhausted its inputs", RuntimeError):
        train_unevenly(model := wrap(mlp()), model.join(throw_on_early_termination=True))
    init_process_group(PEER_BACKEND)
    for divides in (True, False):
        ddp = DistributedDataParallel(with_batch_norm())
        assert_close(own[divides], train_unevenly(ddp, ddp.join(divides)))
    model = wrap(with_batch_norm())
    assert_close(train_unevenly(model, Join([model])), own[True])
    dist.destroy_process_group()


def case_the_process_groups_timeout_holds() -> None:
    init_process_group(PEER_BACKEND)
    model = wrap(mlp(), process_group=dist.new_group(timeout=datetime.timedelta(seconds=5)))
    with gradsync.Group() as other:
        if RANK == 0:
            start = time.monotonic()
            with raises("rank 1", gradsync.GroupFailed):
                squares(model, RANK).backward()
            assert time.monotonic() - start < 60
        other.barrier()
    dist.destroy_process_group()


def case_a_compiled_module_is_cut_at_the_buckets() -> None:
    skip_if(DEVICE.type == "cuda", "tracing is the same on any device")
    init_process_group(PEER_BACKEND)
    counts = []
    for wrapper in (DistributedDataParallel, DataParallel):
        torch._dynamo.reset()
        graphs: list[Any] = []
        module = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
        compiled = torch.compile(module, backend=lambda g, _, seen=graphs: seen.append(g) or g)
        wrapper(compiled, bucket_cap_mb=1)(batch(1, 512)).sum().backward()
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 1
    dist.destroy_process_group()
