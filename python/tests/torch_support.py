"""What the cases with PyTorch share."""

import copy
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from ranks import DEVICE_TYPE

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cpu")
PEER_BACKEND = "gloo"
if DEVICE_TYPE == "cuda":
    DEVICE, PEER_BACKEND = torch.device("cuda", RANK % torch.cuda.device_count()), "nccl"
    torch.cuda.set_device(DEVICE)
    torch.backends.cudnn.deterministic = True
_process_groups = itertools.count()


def init_process_group(backend: str, **keywords: Any) -> None:
    """A file serves as the store, since a TCP store would listen on every interface."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(os.path.join(os.environ["GRADSYNC_TEST_DIRECTORY"], "store"), -1)
    prefixed = dist.PrefixStore(f"{backend}{next(_process_groups)}", store)
    dist.init_process_group(backend, store=prefixed, rank=RANK, world_size=SIZE, **keywords)


def batch(*shape: int, step: int = 0, rank: int = RANK) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(shape, generator=generator).to(DEVICE)


def mlp() -> torch.nn.Sequential:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)]
    return torch.nn.Sequential(*layers).to(DEVICE)


def mean_gradients(module: torch.nn.Module, loss: Callable[[Any, int], Any]) -> list[Any]:
    """What all ranks should get, computed here alone. `loss` takes a module and a rank."""
    twin = copy.deepcopy(module)
    twin.zero_grad()
    for rank in range(SIZE):
        (loss(twin, rank) / SIZE).backward()
        for parameter in twin.parameters():  # autograd may have given several the same memory
            parameter.grad = None if parameter.grad is None else parameter.grad.clone()
    return gradients(twin)


def gradients(module: torch.nn.Module) -> list[Any]:
    return [parameter.grad for parameter in module.parameters()]
