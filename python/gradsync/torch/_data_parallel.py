"""The replacement for DistributedDataParallel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from gradsync import Error, Group, Reducer, Refused, Result, id_create
from gradsync.torch import _internals, _recovery, _tensors
from gradsync.torch._backward import Steps
from gradsync.torch._gradients import Gradients, Slot, form_of

# DDP needs these to be told what this class does by itself.
_NEEDLESS = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph", "output_device")
# These options of a reducer leave gradients that a PyTorch optimiser cannot apply as they are.
_UNSUPPORTED = (
    "defer_scale",
    "sharded",
    "separate_shards",
    "model_group",
    "outer_rate",
    "outer_momentum",
)


def _reducer_options(given: dict[str, Any]) -> dict[str, Any]:
    """None stands for an option's default."""
    known = [name for name in inspect.signature(Reducer).parameters if name != "group"]
    known = [name for name in known if name not in _UNSUPPORTED]
    for name, value in given.items():
        if name in _UNSUPPORTED and value:
            raise Refused(f"the option {name} is not supported by DataParallel", "UNSUPPORTED")
        if name not in (*known, *_UNSUPPORTED, *_NEEDLESS):
            raise TypeError(
                f"there is no option called {name}; the reducer's are {', '.join(known)}"
            )
    return {name: given[name] for name in known if given.get(name) is not None}


def _place_in(process_group: Any, device: torch.device) -> tuple[bytes, int, int] | None:
    if process_group is None and not (dist.is_available() and dist.is_initialized()):
        return None
    process_group = dist.group.WORLD if process_group is None else process_group
    rank = dist.get_rank(process_group)
    if rank < 0:
        raise Refused("this process is not a member of process_group")
    sent = [id_create() if rank == 0 else b""]
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.broadcast_object_list(sent, dist.get_global_rank(process_group, 0), process_group)
    return sent[0], rank, dist.get_world_size(process_group)


def _overlap_pays(group: Group, device: torch.device) -> bool:
    """With no spare core, an exchange on the CPU only interrupts backward and evicts its data."""
    busy_cores = group.num_workers * torch.get_num_threads()
    return device.type != "cpu" or bool(busy_cores < len(os.sched_getaffinity(0)))


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors_in(getattr(value, field.name, None))


def _on_accumulated(steps: weakref.ref[Steps], slot: weakref.ref[Slot], _: object) -> None:
    """The references are weak, so that a module does not keep its wrapper's group open."""
    if (live_steps := steps()) and (live_slot := slot()):
        live_steps.on_accumulated(live_slot)


class DataParallel(torch.nn.Module):
    """Averages a module's gradients over all ranks, while loss.backward() computes them.

    Making one is collective. It uses torch's process group if there is one, and otherwise joins
    the launcher's job. Every rank gets rank 0's parameters and buffers. After backward, each
    gradient is the same on every rank, or None on every rank.

    `options` are those of gradsync.Reducer, such as clip_norm=1 or wire="bf16". Pass
    a GradScaler as `grad_scaler` if clipping, norms or skipping are to work with it.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[Any] | None = None,
        *,
        process_group: Any = None,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float | None = None,
        grad_scaler: Any = None,
        timeout_s: float | None = None,
        min_workers: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if bucket_cap_mb is not None:
            options.setdefault("bucket_bytes", int(bucket_cap_mb * 2**20))
        self._options = _reducer_options(options)
        parameters = sorted(module.parameters(), key=lambda parameter: not parameter.requires_grad)
        if not parameters:
            raise Refused("the module has no parameters")
        if any(torch.nn.parameter.is_lazy(parameter) for parameter in parameters):
            raise Refused("the module has lazy parameters; run one forward pass before wrapping it")
        if ignore_list := _internals.ddp_ignore_list(module):
            raise Refused(f"{ignore_list} is not supported", "UNSUPPORTED")
        if device_ids and len(device_ids) > 1:
            raise Refused(f"device_ids is {device_ids}, but a rank has one device")
        self.module = module
        self._device = device = parameters[0].device
        self._moves_inputs = bool(device_ids)
        self._broadcasts_buffers = broadcast_buffers
        self._buffers_are_due = self._synchronises = True
        place = _place_in(process_group, device)
        self._group = _tensors.join(device, place, timeout_s, min_workers)
        self._overlaps = _overlap_pays(self._group, device)
        scaler = grad_scaler if grad_scaler is not None and grad_scaler.is_enabled() else None
        self._steps = Steps(self._group, device, scaler)
        self._slots: dict[int, Slot] = {}  # by the parameter's identity
        # As decorators these would import the compiler whenever the package is imported.
        self._before = torch.compiler.disable(DataParallel._before_forward)
        self._after = torch.compiler.disable(DataParallel._after_forward)
        self._follow_parameters()

    @property
    def group(self) -> Group:
        """The ranks. With a gradsync group alone, this is where the rank and size come from."""
        return self._group

    @property
    def result(self) -> Result:
        """Of the last backward pass outside no_sync()."""
        return self._steps.result

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of forward passes made inside accumulate on this rank, as in DDP."""
        before, self._synchronises = self._synchronises, False
        try:
            yield
        finally:
            self._synchronises = before

    def add_weight(self, weight: float) -> None:
        """Before backward: the loss is a sum over this many tokens or samples.

        The gradients are then divided by the weight of all ranks. All ranks call it, or none.
        """
        self._steps.add_weight(weight)

    def skip(self) -> None:
        """Before backward: this rank's batch is bad, so no rank gets gradients from the step."""
        self._steps.skips = True

    def recover(self, *state: Any, step: int = 0) -> int:
        """Collective among the ranks that are left, and those that wait to join.

        Call it once before training, and again after a gradsync.GroupFailed. Every rank gets the
        module, `state` and `step` of the rank that had got furthest, and that step is returned.
        `state` is the optimisers, and anything else with a state_dict, such as a scheduler. A
        failure that cannot be overcome is raised again.
        """
        if any(not slot.form for slot in self._slots.values()):
            raise Refused("cannot recover while the trainable parameters change", "UNSUPPORTED")
        with contextlib.suppress(Error):
            self._steps.skip_unfinished()
        self._steps.reset()
        step = _recovery.recover(self._group, self._device, self.module, state, step)
        self._buffers_are_due = False
        return step

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if self._moves_inputs:
            inputs, keywords = _internals.map_tensors(
                lambda tensor: tensor.to(self._device), (inputs, keywords)
            )
        self._before(self)
        output = self.module(*inputs, **keywords)
        self._after(self, output)
        return output

    def __getstate__(self) -> NoReturn:
        raise TypeError("a DataParallel cannot be copied or pickled; use its module or state_dict")

    def _before_forward(self) -> None:
        if _internals.backward_task() != -1:
            # A checkpoint is computing this forward pass again, and may have had gradients off.
            if self._synchronises and not self._steps.in_backward:
                self._follow_parameters()
            return
        exchanges = torch.is_grad_enabled() and self._synchronises
        if exchanges:
            _tensors.refuse_capture(self._device)
        self._steps.before_forward()
        if exchanges:
            self._follow_parameters()
        if self._broadcasts_buffers and self._buffers_are_due:
            _tensors.broadcast(self._group, self._device, self.module.buffers())

    def _after_forward(self, output: Any) -> None:
        self._steps.keep_backward_on_this_thread()
        exchanges = torch.is_grad_enabled() and self._synchronises
        self._buffers_are_due = exchanges
        if torch.is_grad_enabled():
            self._steps.armed = exchanges
        for tensor in _tensors_in(output) if exchanges else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._steps.begin)

    def _follow_parameters(self) -> None:
        """Makes a new reducer if a parameter has been unfrozen, added or converted.

        One that has always been frozen costs nothing. One that is frozen later stays, because a
        program may switch it in every step.
        """
        slots = {
            id(parameter): self._slots.get(id(parameter)) or Slot(name, parameter, self._overlaps)
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad or parameter.grad is not None or id(parameter) in self._slots
        }
        if not slots:
            raise Refused("the module has no parameter that requires a gradient")
        if any(slot.form != form_of(slot.parameter) for slot in slots.values()):
            self._make_reducer(slots)
        for slot in slots.values():
            if slot.hook is None and slot.parameter.requires_grad:
                hook = functools.partial(
                    _on_accumulated, weakref.ref(self._steps), weakref.ref(slot)
                )
                slot.hook = slot.parameter.register_post_accumulate_grad_hook(hook)
                weakref.finalize(slot, slot.hook.remove)

    def _make_reducer(self, slots: dict[int, Slot]) -> None:
        steps = self._steps
        if self._slots and steps.gradients.has_pending_steps():
            raise Refused(
                "the trainable parameters cannot change between the steps of one exchange", "ORDER"
            )
        try:
            _tensors.await_current_stream(self._device, self._group)
            if self._slots:
                steps.gradients.reducer.close()
            for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
                _tensors.check_plain(name, tensor)
            # Backward runs roughly from the last parameter to the first.
            ordered = list(reversed(slots.values()))
            steps.gradients = Gradients(self._group, self._device, self._options, ordered)
            if steps.weight is not None:
                steps.gradients.reducer.add_weight(steps.weight)
        except Error as error:
            for slot in (*self._slots.values(), *slots.values()):
                slot.form = ()
            failure = _tensors.fail(self._group, error)
            # A refusal by the constructor leaves the program no failed group.
            if self._slots and failure is not error:
                raise failure from None
            raise
        self._slots, steps.has_seen_backward = slots, False
        _tensors.broadcast(self._group, self._device, self.module.parameters())
        if self._broadcasts_buffers:
            _tensors.broadcast(self._group, self._device, self.module.buffers())
