"""gradsync's Accelerator on two ranks, against Accelerate's own with DDP."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import accelerate
import peft
import torch
import torch.distributed as dist
from accelerate import utils
from accelerate.state import AcceleratorState, GradientState
from ranks import main, raises, skip_if
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torch_support import DEVICE, PEER_BACKEND, RANK, batch, init_process_group, mlp

from gradsync import Refused
from gradsync.accelerate import Accelerator
from gradsync.torch import DataParallel

DIRECTORY = Path(os.environ["GRADSYNC_TEST_DIRECTORY"])
ON_CPU = DEVICE.type == "cpu"
STOCK = accelerate.Accelerator
DATA = batch(22, 4, rank=0).cpu()


def forget() -> None:
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def started(kind: Any, **options: Any) -> Iterator[Any]:
    init_process_group(PEER_BACKEND if kind is STOCK else "gradsync")
    try:
        accelerator = kind(cpu=ON_CPU, **options)
        yield accelerator
        accelerator.wait_for_everyone()
    finally:
        forget()


class Run:
    def __init__(self, accelerator: Any, make: Callable[[], Any] = mlp, samples: int = 22) -> None:
        self.accelerator, self.module = accelerator, make()
        optimizer = torch.optim.SGD(self.module.parameters(), 0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.model, self.optimizer, self.scheduler, self.loader = accelerator.prepare(
            self.module, optimizer, scheduler, DataLoader(DATA[:samples], 2)
        )
        wrapper = getattr(self.model, "_orig_mod", self.model)
        assert isinstance(wrapper, DistributedDataParallel)
        assert isinstance(wrapper, DataParallel) == isinstance(accelerator, Accelerator)

    def epoch(self, before_backward: Callable[[int], object] = lambda _: None) -> Any:
        accelerator, norms = self.accelerator, []
        for number, inputs in enumerate(self.loader):
            with accelerator.accumulate(self.model):
                loss = self.model(inputs).square().mean()
                before_backward(number)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(self.model.parameters(), 0.3).item())
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self.module.state_dict(), torch.tensor(norms)


def expect_same(
    work: Callable[[Any], Any] = lambda accelerator: Run(accelerator).epoch(),
    atol: float = 1e-6,
    **options: Any,
) -> None:
    results = []
    for kind in STOCK, Accelerator:
        with started(kind, **options) as accelerator:
            results.append(work(accelerator))
    assert_close(*results, rtol=0, atol=atol)


def case_it_starts_the_process_group() -> None:
    handler = utils.InitProcessGroupKwargs(
        backend="gradsync", init_method=f"file://{DIRECTORY}/own", timeout=timedelta(seconds=99)
    )
    with mock.patch("torch.accelerator.is_available", return_value=not ON_CPU):
        accelerator = Accelerator(kwargs_handlers=[handler])  # without cpu=True
    assert dist.get_backend() == "gradsync" and accelerator.num_processes == 2
    assert accelerator.device.type == DEVICE.type
    assert accelerator.reduce(torch.ones(1, device=DEVICE), "sum").item() == 2
    accelerator.end_training()


def case_accumulation_clipping_and_metrics() -> None:
    def work(accelerator: Any) -> Any:
        run = Run(accelerator)
        trained = run.epoch()
        if isinstance(run.model, DataParallel):
            assert run.model.compare() and run.model.stats().exchanges == 2
        with torch.no_grad():
            outputs = torch.cat([accelerator.gather_for_metrics(run.model(x)) for x in run.loader])
        assert len(outputs) == len(DATA) and accelerator.unwrap_model(run.model) is run.module
        assert accelerator.gather_for_metrics([RANK], use_gather_object=True) == [0, 1]
        return trained, outputs

    expect_same(work, gradient_accumulation_steps=4)


def case_mixed_precision() -> None:
    def work(accelerator: Any) -> Any:
        run, seen = Run(accelerator), set()
        run.module[0].register_forward_hook(lambda _, __, output: seen.add(output.dtype))
        trained = run.epoch()
        assert seen == {torch.bfloat16 if ON_CPU else torch.float16}
        assert ON_CPU or accelerator.scaler.get_scale() < 2**18  # it has overflowed
        return trained[0], accelerator.scaler and accelerator.scaler.get_scale()

    handlers = [utils.GradScalerKwargs(init_scale=2.0**18)]
    expect_same(work, mixed_precision="bf16" if ON_CPU else "fp16", kwargs_handlers=handlers)


def case_arguments_and_hooks_of_ddp() -> None:
    def work(accelerator: Any) -> Any:
        run = Run(accelerator)
        assert not run.model.broadcast_buffers and run.model.bucket_bytes_cap == 2**20
        run.model(batch(3, 4)).square().sum().backward()
        grad = run.module[0].weight.grad
        assert_close(grad, grad.half().float(), rtol=0, atol=0)
        return grad

    handler = utils.DistributedDataParallelKwargs(
        broadcast_buffers=False, bucket_cap_mb=1, comm_hook=utils.DDPCommunicationHookType.FP16
    )
    expect_same(work, atol=1e-3, kwargs_handlers=[handler])


class Blocks(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.blocks[1](self.blocks[0](inputs).tanh())


def case_compilation() -> None:
    def work(accelerator: Any) -> Any:
        run = Run(accelerator, Blocks)
        assert accelerator.unwrap_model(run.model, keep_torch_compile=False) is run.module
        return run.epoch(), run.model.state_dict()

    for is_regional in False, True:
        plugin = utils.TorchDynamoPlugin(backend="eager", use_regional_compilation=is_regional)
        expect_same(work, dynamo_plugin=plugin, gradient_accumulation_steps=2)


def case_lora() -> None:
    def make() -> Any:
        return peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0", "2"]))

    expect_same(lambda accelerator: Run(accelerator, make).epoch())


def case_checkpoints_interchange() -> None:
    for writer, reader in (STOCK, Accelerator), (Accelerator, STOCK):
        with started(writer) as accelerator:
            run = Run(accelerator)
            run.epoch()
            accelerator.save_state(DIRECTORY / writer.__module__)
            expected = run.epoch()
        with started(reader) as accelerator:
            run = Run(accelerator)
            accelerator.load_state(DIRECTORY / writer.__module__)
            assert_close(run.epoch(), expected, rtol=0, atol=1e-6)


def case_one_rank_skips_for_all() -> None:
    def work(accelerator: Any) -> Any:
        run = Run(accelerator)

        def spoil(number: int) -> None:
            if isinstance(run.model, DataParallel):
                if number in (0, 5) and RANK == 1:
                    run.model.skip()
            else:
                run.optimizer.step = (lambda: None) if number in (0, 1, 4, 5) else step

        step = run.optimizer.step
        return run.epoch(spoil)[0]

    expect_same(work, gradient_accumulation_steps=2)
    if not ON_CPU:
        handlers = [utils.GradScalerKwargs(init_scale=64.0)]
        options = {"mixed_precision": "fp16", "kwargs_handlers": handlers}
        with started(Accelerator, **options) as accelerator:
            run = Run(accelerator)
            assert_close(run.epoch(lambda _: RANK and run.model.skip())[0], mlp().state_dict())
            assert accelerator.scaler.get_scale() == 64


def case_a_backward_pass_can_be_made_to_exchange() -> None:
    def work(accelerator: Any) -> Any:
        run = Run(accelerator)
        with accelerator.no_sync(run.model):
            losses = [run.model(batch(3, 4, step=step)).square().sum() for step in range(2)]
        accelerator.backward(losses[0])
        with accelerator.trigger_sync_in_backward(run.model):
            accelerator.backward(losses[1])
        run.optimizer.step()
        return run.module.state_dict()

    expect_same(work)


def case_uneven_inputs() -> None:
    skip_if(ON_CPU, "Accelerate joins only on GPUs")

    def work(accelerator: Any) -> Any:
        run = Run(accelerator, samples=10)
        with accelerator.join_uneven_inputs([run.model], even_batches=False):
            assert len(run.epoch()[1]) == 3 - RANK
        return run.module.state_dict()

    expect_same(work)


def case_only_a_model_that_trains_is_wrapped() -> None:
    with started(Accelerator) as accelerator:
        frozen, judged, module = mlp().requires_grad_(False), mlp(), mlp()
        assert accelerator.prepare(frozen) is frozen
        assert accelerator.prepare_model(judged, evaluation_mode=True) is judged
        model = accelerator.prepare(module)
        assert accelerator.prepare(model) is model
        assert isinstance(accelerator.prepare(module), DataParallel)


def case_refusals() -> None:
    with raises("does not support FSDP", Refused):
        Accelerator(fsdp_plugin=utils.FullyShardedDataParallelPlugin())
    with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"), raises("DeepSpeed", Refused):
        Accelerator()
    with mock.patch.dict(os.environ, LOCAL_RANK="-1", WORLD_SIZE="1"):
        accelerate.PartialState(cpu=ON_CPU)  # which takes this process to be alone
    init_process_group("gradsync")
    with raises("has 2 ranks, but Accelerate shares the data among 1", Refused):
        Accelerator().prepare(mlp())


if __name__ == "__main__":
    main(globals(), forget)
