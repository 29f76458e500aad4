"""Hugging Face's Accelerator, with gradsync's DataParallel and backend."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from accelerate.utils import (
    DistributedType,
    DynamoBackend,
    InitProcessGroupKwargs,
    compile_regions,
    get_cpu_distributed_information,
    parse_flag_from_env,
)

from gradsync import Refused
from gradsync.torch import DataParallel

__all__ = ["Accelerator"]

# By the argument that asks for each: its name, and the variable that `accelerate launch` sets.
_NOT_DATA_PARALLEL = {
    "fsdp_plugin": ("FSDP", "ACCELERATE_USE_FSDP"),
    "deepspeed_plugin": ("DeepSpeed", "ACCELERATE_USE_DEEPSPEED"),
    "deepspeed_plugins": ("DeepSpeed", "ACCELERATE_USE_DEEPSPEED"),
    "megatron_lm_plugin": ("Megatron-LM", "ACCELERATE_USE_MEGATRON_LM"),
}
_SERVED = DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU
_PREPARED = "_is_accelerate_prepared"


def _refusal(name: str) -> Refused:
    return Refused(
        f"gradsync's Accelerator replicates a model on CPUs or CUDA GPUs, and does not support "
        f"{name}; use accelerate.Accelerator for that",
        "UNSUPPORTED",
    )


def _start_process_group(handlers: list[Any]) -> list[Any]:
    """Returns the handlers that are left for Accelerate, which knows no such backend on CPUs."""
    own = next((each for each in handlers if isinstance(each, InitProcessGroupKwargs)), None)
    options = own.to_kwargs() if own else {}
    if options.pop("backend", None) not in (None, "gradsync"):
        return handlers
    if not dist.is_initialized():
        place = get_cpu_distributed_information()
        os.environ.setdefault("MASTER_PORT", "29500")  # Accelerate's default under mpirun
        dist.init_process_group("gradsync", rank=place.rank, world_size=place.world_size, **options)
    return [each for each in handlers if each is not own]


class _Alone(DataParallel):
    """Accelerate wraps nothing in one process, so programs expect the module's attributes there."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)


class Accelerator(accelerate.Accelerator):
    """It takes the arguments of accelerate.Accelerator, and prepares models as DataParallel.

    Under a launcher it starts the "gradsync" process group, unless there is a process group already
    or InitProcessGroupKwargs names another backend.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **keywords).arguments
        for argument, (name, variable) in _NOT_DATA_PARALLEL.items():
            if given.get(argument) is not None or parse_flag_from_env(variable):
                raise _refusal(name)
        has_local_rank = int(os.environ.get("LOCAL_RANK", -1)) != -1
        if has_local_rank or get_cpu_distributed_information().world_size > 1:
            if not torch.accelerator.is_available():
                given["cpu"] = True  # or else each rank would train alone
            given["kwargs_handlers"] = _start_process_group(given.get("kwargs_handlers") or [])
        super().__init__(**given)
        if self.distributed_type not in _SERVED:
            raise _refusal(self.distributed_type.value)
        if (config := self.parallelism_config) and config.total_size != config.dp_replicate_size:
            raise _refusal("a parallelism_config that splits the model or its sequences")

    def prepare_model(
        self,
        model: torch.nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> torch.nn.Module:
        is_left_alone = evaluation_mode or getattr(model, _PREPARED, False)
        # This places the module and adds autocast, both in place, and makes no DDP.
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        devices = {each.device for each in model.parameters() if each.requires_grad}
        if is_left_alone or not devices or (len(devices) > 1 and self.num_processes == 1):
            return prepared
        setattr(model, _PREPARED, False)  # preparing it again must not give the bare module
        wrapper = self._wrap(model)
        # As with DDP, the compiler goes around the wrapper, so that it sees the buckets.
        if (plugin := self.state.dynamo_plugin).backend != DynamoBackend.NO:
            compiler = compile_regions if plugin.use_regional_compilation else torch.compile
            wrapper = compiler(wrapper, **plugin.to_kwargs())
        setattr(wrapper, _PREPARED, True)
        return wrapper

    def _wrap(self, model: torch.nn.Module) -> torch.nn.Module:
        options = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
        if self.multi_device and not parse_flag_from_env("ACCELERATE_BYPASS_DEVICE_MAP"):
            options["device_ids"] = [self.device.index]
        kind = _Alone if self.num_processes == 1 else DataParallel
        wrapper = kind(model, grad_scaler=self.scaler, **options)
        if wrapper.group.num_workers != self.num_processes:
            raise Refused(
                f"the job has {wrapper.group.num_workers} ranks, but Accelerate shares the data "
                f"among {self.num_processes}; use a launcher that sets LOCAL_RANK, such as "
                "gradsync run, and make the Accelerator before any PartialState"
            )
        if self.ddp_handler and self.num_processes > 1:
            self.ddp_handler.register_comm_hook(wrapper)
        return wrapper

    @staticmethod
    @contextlib.contextmanager
    def trigger_sync_in_backward(model: torch.nn.Module) -> Iterator[None]:
        """Accelerate arms DDP's reducer here, which the wrapper does not have."""
        with accelerate.Accelerator.trigger_sync_in_backward(model):
            if not isinstance(model, DataParallel):
                yield
                return
            backward = model._replica().backward
            was_armed, backward.is_armed = backward.is_armed, True
            try:
                yield
            finally:
                backward.is_armed = was_armed
