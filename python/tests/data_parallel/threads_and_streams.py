"""Exceptions, signals, threads, streams and graphs."""

import os
import signal
import threading
import time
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
from data_parallel.support import Custom, check_steps, fail, squares, wrap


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
