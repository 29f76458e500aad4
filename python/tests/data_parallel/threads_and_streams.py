"""Exceptions, signals, threads, streams and graphs."""

import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from ranks import raises, skip_if
from torch.testing import assert_close
from torch_support import (
    DEVICE,
    RANK,
    batch,
    gradients,
    mean_gradients,
    mlp,
)

import gradsync
from data_parallel.support import Custom, check_steps, fail, serial_step, squares, weights, wrap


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
    model = wrap(mlp())
    with ThreadPoolExecutor(1) as pool:
        for fails in (False, True, False):
            model.zero_grad()
            inputs = batch(3, 4).requires_grad_()
            if fails:
                inputs.register_hook(fail)
            error = pool.submit(model(inputs).square().sum().backward).exception()
            assert isinstance(error, ValueError) == fails == model.result.skipped
            assert_close(gradients(model), [None] * 6 if fails else mean_gradients(mlp(), squares))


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


def case_a_whole_step_in_a_graph() -> None:
    """Each replay decides anew whether to update, and by how much to clip."""
    skip_if(DEVICE.type != "cuda", "the CPU has no graphs")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        module, twin, inputs = mlp(), mlp(), batch(3, 4)
        module.register_buffer("counter", torch.zeros(1, device=DEVICE))
        model = wrap(module, clip_norm=0.5)
        optimizer, reference = (
            torch.optim.AdamW(each.parameters(), 0.01, fused=True, capturable=True)
            for each in (model, twin)
        )

        def step() -> None:
            optimizer.zero_grad()
            model(inputs).square().sum().backward()
            optimizer.step()

        with (
            torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
            raises("only if a fused optimiser guards its replays", gradsync.Refused),
        ):
            model(inputs + 1)
        step()
        with torch.cuda.graph(graph, stream=stream):
            step()
        for number in range(1, 4):
            inputs.copy_(batch(3, 4, step=number) * (torch.nan if (number, RANK) == (2, 1) else 1))
            graph.replay()
            with warnings.catch_warnings(record=True):
                assert model.result.apply == (number != 2)
        for number in (0, 1, 3):
            serial_step(twin, reference, [number], clip_norm=0.5)
        assert_close(weights(model), weights(twin))
        graph.reset()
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
