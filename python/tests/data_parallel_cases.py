"""gradsync.torch.DataParallel on two ranks, against gradients computed by one process."""

import copy
import gc
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from ranks import main, raises, skip_if, skip_on_gpusim
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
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
from gradsync._native import library
from gradsync.torch import DataParallel

Loss = Callable[[Any, int], Any]


class Custom(nn.Module):
    """The layers of mlp(), with any forward pass."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.first, _, self.second, self.last = mlp()
        self.function = forward

    def forward(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)


def squares(model: Any, rank: int) -> torch.Tensor:
    return model(batch(3, 4, rank=rank)).square().sum()


def check_steps(model: DataParallel, loss: Loss = squares, **tolerances: float) -> None:
    """The first step sends nothing early, and the second follows a new plan."""
    for _ in range(3):
        expected = mean_gradients(model.module, loss)
        model.zero_grad()
        loss(model, RANK).backward()
        assert model.result.apply
        assert_close(gradients(model), expected, **tolerances)


def having_cores(count: int) -> Any:
    return mock.patch("os.sched_getaffinity", return_value=set(range(count)))


def wrap(module: nn.Module, **options: Any) -> DataParallel:
    return DataParallel(module, bucket_bytes=16, **options)


def case_construction_and_state_dict() -> None:
    module = mlp()
    module[0].bias.data.fill_(RANK + 5).requires_grad_(False)
    model = DataParallel(module, find_unused_parameters=True, bucket_cap_mb=1, wire="F32")
    assert model.module is module and module[0].bias.eq(5).all()
    assert list(model.state_dict()) == [f"module.{key}" for key in module.state_dict()]
    assert (model.group.rank, model.group.num_workers) == (RANK, 2)
    check_steps(model)
    with raises("use its module", TypeError):
        copy.deepcopy(model)


def leaves_during_backward(model: DataParallel) -> bool:
    check_steps(model)
    inputs = batch(3, 4).requires_grad_()
    statuses = []
    reducer = model._steps.gradients.reducer._handle
    # A weight is refused, with ORDER, once a step has reported a tensor.
    inputs.register_hook(lambda _: statuses.append(library.gradsync_reducer_add_weight(reducer, 1)))
    model(inputs).sum().backward()
    assert statuses in ([0], [2])
    return statuses == [2]


def case_gradients_leave_during_backward() -> None:
    assert leaves_during_backward(wrap(mlp()))


def case_cpu_gradients_wait_if_no_core_is_spare() -> None:
    with having_cores(2):
        model = wrap(mlp())
    assert leaves_during_backward(model) == (DEVICE.type == "cuda")


def case_ranks_may_differ_in_spare_cores() -> None:
    with having_cores(2 + RANK):
        check_steps(wrap(mlp()))


def case_no_sync_accumulates() -> None:
    model = wrap(mlp())
    expected = mean_gradients(model.module, lambda m, rank: squares(m, rank) + squares(m, rank + 2))
    for _ in range(3):
        model.zero_grad(set_to_none=False)
        with model.no_sync():
            squares(model, RANK + 2).backward()
        assert_close(
            gradients(model), mean_gradients(model.module, lambda m, _: squares(m, RANK + 2))
        )
        squares(model, RANK).backward()
        assert_close(gradients(model), expected)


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


def case_autocast_with_grad_scaler() -> None:
    def loss(model: Any, rank: int) -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.float16):
            return model(batch(3, 4, rank=rank)).float().square().sum()

    for clips in (False, True):
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=64)
        model = wrap(mlp(), **({"clip_norm": 0.5, "grad_scaler": scaler} if clips else {}))
        optimizer = torch.optim.SGD(model.parameters(), 0)
        expected = mean_gradients(model.module, loss)
        norm = torch.cat([grad.flatten() for grad in expected]).norm()
        for overflows in (True, False):
            optimizer.zero_grad()
            scaler.scale(loss(model, RANK) * (1e30 if overflows and RANK else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 32
        expected = [grad * (0.5 / norm if clips else 1) for grad in expected]
        assert_close(gradients(model), expected, rtol=1e-2, atol=1e-3)


def case_activation_checkpointing() -> None:
    def loss(model: Any, rank: int) -> torch.Tensor:
        output = model(batch(3, 4, rank=rank).requires_grad_())
        return getattr(output, "hidden", output).square().sum()

    for reentrant in (False, True):

        def shared(m: Any, x: torch.Tensor, reentrant: bool = reentrant) -> torch.Tensor:
            for layer in (m.first, m.second, m.second):
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return checkpoint(m.last, m.first(x), use_reentrant=reentrant)

        check_steps(wrap(Custom(shared)), loss)
        # No hook can be put on an output that is hidden in an object.
        check_steps(wrap(Custom(lambda m, x: type("Box", (), {"hidden": shared(m, x)}))), loss)


def case_a_checkpoint_around_the_wrapper() -> None:
    def loss(model: Any, rank: int) -> torch.Tensor:
        return checkpoint(model, batch(3, 4, rank=rank).requires_grad_(), use_reentrant=True).sum()

    module = mlp()
    module[0].requires_grad_(False)
    model = wrap(module)
    module[0].requires_grad_(True)
    check_steps(model, loss)


def case_checkpointing_that_starts_late() -> None:
    skip_on_gpusim("the skipped step writes a gradient that is being reduced, which is a race")

    def forward(m: Any, x: torch.Tensor, late: bool) -> torch.Tensor:
        x = checkpoint(m.first, x, use_reentrant=True) if late else x
        return m.first(m.second(x))

    def loss(late: bool) -> Loss:
        return lambda m, rank: m(batch(3, 4, rank=rank).requires_grad_(), late).sum()

    model = wrap(Custom(forward))
    check_steps(model, loss(False))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss(True)(model, RANK).backward()
    assert model.result.skipped and "gradient of first." in str(caught[-1].message)
    check_steps(model, loss(True))


def fail(_: object) -> None:
    raise ValueError("a bad batch")


def case_an_exception_in_backward_skips_the_step() -> None:
    model = wrap(mlp())
    for failing in ({1}, {0, 1}, {0}):
        inputs = batch(3, 4).requires_grad_()
        if RANK in failing:
            inputs.register_hook(fail)
            with raises("a bad batch", ValueError):
                model(inputs).sum().backward()
        else:
            model(inputs).sum().backward()
        assert model.result.skipped and gradients(model) == [None] * 6
        check_steps(model)


def case_an_exception_arrives_after_its_step() -> None:
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    threads: set[threading.Thread] = set()
    for _ in range(5):
        check_steps(model)
        optimizer.zero_grad()
        inputs = batch(3, 4).requires_grad_()
        inputs.register_hook(lambda _: threads.add(threading.current_thread()))
        loss = model(inputs).sum()
        if RANK == 0:
            inputs.register_hook(fail)
            with raises("a bad batch", ValueError):
                loss.backward()
        else:
            time.sleep(0.05)
            loss.backward()
        assert model.result.skipped and threads == {threading.current_thread()}
        optimizer.step()
        assert model.group.all_reduce_scalars([1], "sum") == [2]
    assert_close(list(model.parameters()), list(mlp().parameters()), rtol=0, atol=0)


def case_a_model_on_the_cpu_keeps_its_gpu_part_on_the_thread() -> None:
    skip_if(DEVICE.type != "cuda", "it needs two kinds of device")
    threads = []

    def forward(m: Any, x: torch.Tensor) -> torch.Tensor:
        hidden = m.first(x).to(DEVICE).tanh()
        hidden.register_hook(lambda _: threads.append(threading.current_thread()))
        return m.last(hidden.tanh().cpu())

    wrap(Custom(forward).cpu())(batch(3, 4).cpu()).sum().backward()
    assert threads == [threading.current_thread()]


def case_backward_on_another_thread_than_forward() -> None:
    def backward(loss: torch.Tensor) -> None:
        if DEVICE.type == "cuda":
            with raises(r"set_multithreading_enabled\(False\)"):
                loss.backward(retain_graph=True)
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()

    model = wrap(mlp())
    with ThreadPoolExecutor() as pool:
        pool.submit(backward, squares(model, RANK)).result()
    assert_close(gradients(model), mean_gradients(mlp(), squares))


def case_branches_on_two_streams() -> None:
    skip_if(DEVICE.type != "cuda", "the CPU has no streams")
    own, side = torch.cuda.current_stream(), torch.cuda.Stream()

    def forward(m: Any, x: torch.Tensor) -> torch.Tensor:
        side.wait_stream(own)
        with torch.cuda.stream(side):
            branch = m.first(x).tanh()
        x.record_stream(side)
        trunk = m.second(x).tanh()
        own.wait_stream(side)
        branch.record_stream(own)
        return m.last(branch * trunk)

    model = wrap(Custom(forward))
    for _ in range(2):
        check_steps(model)
        model.zero_grad()
        inputs = batch(3, 4).requires_grad_()
        inputs.register_hook(fail)
        with raises("a bad batch", ValueError):
            model(inputs).sum().backward()
        assert model.result.skipped


def case_a_graph_capture_is_refused() -> None:
    skip_if(DEVICE.type != "cuda", "the CPU has no graphs")
    stream, words = torch.cuda.Stream(), "cannot be captured in a CUDA graph"
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        module, inputs = mlp(), batch(3, 4)
        module.register_buffer("counter", torch.zeros(1, device=DEVICE))
        model = wrap(module)
        loss = model(inputs).sum()
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            with raises(words):
                model(inputs)
            with raises(words), torch.no_grad():
                model(inputs)  # it would broadcast the buffer
            with raises(words):
                loss.backward()
        check_steps(model)
    torch.cuda.current_stream().wait_stream(stream)


def case_a_graphed_module_accumulates() -> None:
    """Each replay of backward writes the gradients to the same memory."""
    skip_if(DEVICE.type != "cuda", "the CPU has no graphs")
    model = wrap(torch.cuda.make_graphed_callables(mlp(), (batch(3, 4),)))
    for _ in range(2):
        model.zero_grad()
        with model.no_sync():
            (0.25 * squares(model, RANK)).backward()
        (0.75 * squares(model, RANK)).backward()
        assert_close(gradients(model), mean_gradients(mlp(), squares))


def case_other_uses_of_autograd() -> None:
    def penalty(model: Any, rank: int) -> torch.Tensor:
        inputs = batch(3, 4, rank=rank).requires_grad_()
        output = model(inputs).sum()
        return output + torch.autograd.grad(output, inputs, create_graph=True)[0].square().sum()

    model = wrap(mlp())
    check_steps(model, penalty)
    check_steps(model, lambda m, rank: m(batch(3, 4, rank=rank)).mul_(2).sum())
    expected = mean_gradients(model.module, lambda m, rank: 2 * squares(m, rank))
    model.zero_grad()
    for loss in [squares(model, RANK), squares(model, RANK)]:
        loss.backward()
    assert_close(gradients(model), expected)
    if RANK == 0:
        squares(model.module, 0).backward()  # as in DDP, this is no step
    check_steps(model)


def case_two_models_in_one_backward() -> None:
    skip_on_gpusim("nothing orders the launches of the two wrappers' communicators")
    first, second = wrap(mlp()[:2]), wrap(mlp()[2:])
    for _ in range(3):
        both = nn.Sequential(first, second)
        both.zero_grad()
        squares(both, RANK).backward()
        assert_close(gradients(both), mean_gradients(mlp(), squares))


def case_compiled() -> None:
    model = wrap(mlp())
    compiled = torch.compile(model, backend="aot_eager")
    check_steps(model, lambda m, rank: squares(compiled if m is model else m, rank))


def case_weights_and_skip() -> None:
    model = wrap(mlp(), measure_norm=True)
    expected = [grad / 4 for grad in mean_gradients(model.module, squares)]
    model.add_weight(2)
    model.add_weight(torch.tensor(4 * RANK))
    squares(model, RANK).backward()
    assert_close(gradients(model), expected)
    assert model.result.weight == 8
    norm = torch.cat([grad.flatten() for grad in expected]).norm().item()
    assert_close(model.result.norm, norm, rtol=1e-5, atol=0)
    if RANK == 1:
        model.skip()
    squares(model, RANK).backward()
    assert model.result.skipped and gradients(model) == [None] * 6
    (squares(model, RANK) * (torch.nan if RANK else 1)).backward()
    assert model.result.non_finite and gradients(model) == [None] * 6


def case_sync_every() -> None:
    for hold_updates in (False, True):
        model = wrap(mlp(), sync_every=3, hold_updates=hold_updates)
        expected = mean_gradients(model.module, lambda m, rank: 3 * squares(m, rank))
        for step in range(6):
            model.zero_grad()
            squares(model, RANK).backward()
            assert_close(gradients(model), expected if step % 3 == 2 else [None] * 6)


def case_wires() -> None:
    check_steps(wrap(mlp(), wire="bf16"), rtol=2e-2, atol=2e-2)
    model = wrap(nn.Linear(64, 64).to(DEVICE), wire="low-rank", low_rank=1)
    model(batch(8, 64)).square().sum().backward()
    assert torch.linalg.matrix_rank(model.module.weight.grad, rtol=1e-4) == 1


def case_refusals() -> None:
    for words, options in (
        ("sharded is not supported", {"sharded": True}),
        ("defer_scale is not supported", {"defer_scale": True}),
        ("sync_every is -1", {"sync_every": -1}),
        ("ordered is 'no'", {"ordered": "no"}),
        ("wire is 'fp8'", {"wire": "fp8"}),
    ):
        with raises(words):
            DataParallel(mlp(), **options)
    with raises("no option called clip", TypeError):
        DataParallel(mlp(), clip=1)
    with raises(r"weight \[3, 2\]"):
        DataParallel(nn.Linear(2 + RANK, 3 - RANK, bias=False).to(DEVICE))
    with raises("the gradient of weight is sparse"):
        model = DataParallel(nn.Embedding(4, 2, sparse=True).to(DEVICE))
        model(torch.tensor([1], device=DEVICE)).sum().backward()


def case_ctrl_c_in_backward() -> None:
    model = wrap(mlp())
    with gradsync.Group() as other:
        loss = squares(model, RANK)
        if RANK == 0:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            with raises("", KeyboardInterrupt):
                loss.backward()
        other.barrier()
    with raises("rank 0"):
        squares(model, RANK).backward()


def case_ctrl_c_after_an_exception_in_backward() -> None:
    model = wrap(mlp())
    with gradsync.Group() as other:
        if RANK == 0:
            inputs = batch(3, 4).requires_grad_()
            inputs.register_hook(fail)
            loss = model(inputs).sum()
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with raises("a bad batch", ValueError):
                loss.backward()
        other.barrier()
    with raises("", KeyboardInterrupt if RANK == 0 else gradsync.Error):
        squares(model, RANK).backward()


def case_data_loader_workers() -> None:
    model = wrap(mlp())
    for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
        check_steps(model)


def case_a_dropped_wrapper_lets_go() -> None:
    module = mlp()
    check_steps(wrap(module))
    gc.collect()
    assert not module[0].weight._post_accumulate_grad_hooks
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
            "fills_a_batch": values.repeat(1 << 20),
            "counter": values[0].long(),
            "conjugate": (values * 1j).conj(),
            "with_gaps": values.clone()[::2],
        }

    module = mlp()
    for name, buffer in buffers_of(RANK).items():
        module.register_buffer(name, buffer)
    wrap(module)
    assert_close(dict(module.named_buffers()), buffers_of(0), rtol=0, atol=0)


def start_afresh() -> None:
    torch.autograd.set_multithreading_enabled(True)
    gc.collect()


if __name__ == "__main__":
    with having_cores(64):
        main(globals(), start_afresh)
