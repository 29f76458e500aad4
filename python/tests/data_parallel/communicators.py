"""Other communicators on the wrapper's GPU. gpusim stops if two of them launch in no order."""

import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from ranks import skip_if
from torch_support import DEVICE, SIZE, init_process_group, mlp

import gradsync
from data_parallel.support import Custom, check_steps, squares, wrap


def needs_a_gpu() -> None:
    skip_if(DEVICE.type != "cuda", "only NCCL's launches need an order")


def check_collectives_in_backward(backend: str) -> None:
    def forward(m: Any, x: torch.Tensor) -> torch.Tensor:
        hidden = m.first(x)
        hidden.register_hook(lambda grad: dist.all_reduce(torch.ones_like(grad)))
        return m.last(m.second(hidden))

    needs_a_gpu()
    init_process_group(backend)
    check_steps(wrap(Custom(forward)))
    dist.destroy_process_group()


def case_nccls_collectives_in_backward_end_the_overlap() -> None:
    """SyncBatchNorm does this."""
    check_collectives_in_backward("nccl")


def case_the_backends_collectives_in_backward_end_the_overlap() -> None:
    check_collectives_in_backward("gradsync")


def check_open_collectives(backend: str) -> None:
    """One is open during the broadcast of the buffers, and one during backward."""
    needs_a_gpu()
    init_process_group(backend)
    module, works = mlp(), []
    module.register_buffer("count", torch.zeros(1, device=DEVICE))
    model = wrap(module)

    def start() -> None:
        tensor = torch.ones(2, device=DEVICE)
        works.append((dist.all_reduce(tensor, async_op=True), tensor))

    def loss(each: Any, rank: int) -> torch.Tensor:
        if each is not model:
            return squares(each, rank)
        start()
        result = squares(each, rank)
        start()
        return result

    check_steps(model, loss)
    for work, tensor in works:
        work.wait()
        assert tensor.tolist() == [SIZE] * 2
    dist.destroy_process_group()


def case_a_collective_of_nccl_may_stay_open() -> None:
    check_open_collectives("nccl")


def case_a_collective_of_the_backend_may_stay_open() -> None:
    check_open_collectives("gradsync")


def case_only_a_group_of_the_programs_own_gets_a_warning() -> None:
    needs_a_gpu()
    with tempfile.TemporaryFile() as log:
        standard = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            wrappers = wrap(mlp()), wrap(mlp())
            gradsync.Group("cuda", keep_device=True).close()
        finally:
            os.dup2(standard, 2)
            os.close(standard)
        log.seek(0)
        assert log.read().count(b"a second group") == len(wrappers) - 1
