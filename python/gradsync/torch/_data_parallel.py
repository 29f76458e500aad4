"""The replacement for DistributedDataParallel."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, Joinable

from gradsync import Comparison, Group, GroupFailed, Refused, Result, Stats
from gradsync.torch import _internals, _options
from gradsync.torch._job import Job
from gradsync.torch._job_replica import JobReplica
from gradsync.torch._join import Uneven
from gradsync.torch._replica import Replica, tensors_in
from gradsync.torch._tensors import is_capturing

_DEFAULT_BUCKET_BYTES = 25 << 20


def _device_of(module: torch.nn.Module) -> torch.device:
    ignored = _internals.ignored_names(module)
    parameters = [each for name, each in module.named_parameters() if name not in ignored]
    if not parameters:
        raise Refused("the module has no parameters")
    if any(torch.nn.parameter.is_lazy(parameter) for parameter in parameters):
        raise Refused("the module has lazy parameters; run one forward pass before wrapping it")
    device: torch.device = min(parameters, key=lambda each: not each.requires_grad).device
    return device


def _untraced_itself(function: Any) -> Any:
    return _internals.untraced(function, recursive=False)


def replica_of(model: DataParallel) -> Replica:
    return DataParallel._replica(model)


class DataParallel(_internals.DdpInternals):
    """Averages a module's gradients over all ranks, while loss.backward() computes them.

    Making one is collective. It uses torch's process group if there is one, and otherwise joins
    the launcher's job. Every rank gets rank 0's parameters and buffers.

    It takes the arguments of DistributedDataParallel, and is an instance of that class. `options`
    are those of gradsync.Reducer, such as clip_norm=1 or wire="bf16".
    """

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        *,
        bucket_cap_mb_list: Sequence[float] | None = None,
        forward_sync_buffers: bool | None = None,
        grad_scaler: Any = None,
        timeout_s: float | None = None,
        min_workers: int | None = None,
        **options: Any,
    ) -> None:
        torch.nn.Module.__init__(self)  # DDP's own constructor would make its reducer
        Joinable.__init__(self)
        if mixed_precision is not None:
            raise Refused("mixed_precision is not supported; use torch.autocast", "UNSUPPORTED")
        if device_ids and len(device_ids) > 1:
            raise Refused(f"device_ids is {device_ids}, but a rank has one device")
        if device_mesh is not None:
            if process_group is not None or device_mesh.ndim != 1:
                raise Refused("device_mesh must have one dimension, and come without process_group")
            process_group, self.device_mesh = device_mesh.get_group(0), device_mesh
        if bucket_cap_mb_list:
            bucket_cap_mb = max(bucket_cap_mb_list)
        if bucket_cap_mb is not None:
            options.setdefault("bucket_bytes", max(1, int(bucket_cap_mb * 2**20)))
        self._options = _options.reducer_options(options)
        self._scaler = grad_scaler if grad_scaler is not None and grad_scaler.is_enabled() else None
        if self._scaler and self._options.get("sync_every", 1) > 1:
            raise Refused(
                "a GradScaler cannot be combined with sync_every, whose steps leave it no "
                "gradients; accumulate under no_sync()",
                "UNSUPPORTED",
            )
        self._timeout_s, self._min_workers = timeout_s, min_workers
        self._has_hook = False

        # These are DDP's attributes, which programs and trainers read and set.
        self.module, self.device = module, _device_of(module)
        self.device_type = self.device.type
        self.device_ids = [self.device.index] if device_ids else None
        self.output_device = self.device.index if device_ids else None
        self.dim, self.static_graph = dim, static_graph
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.process_group = process_group or _options.default_process_group()
        self.parameters_to_ignore = _internals.ignored_names(module)
        self.bucket_bytes_cap = int(self._options.get("bucket_bytes") or _DEFAULT_BUCKET_BYTES)
        self.reducer, self.logger = _internals.DdpReducer(), None
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        begins_alike = forward_sync_buffers is not None or broadcast_buffers in (None, True)
        self.forward_sync_buffers = (
            begins_alike if forward_sync_buffers is None else forward_sync_buffers
        )

        self._start()
        replica = self._replica()
        if init_sync:
            replica.broadcast_state(0, with_buffers=begins_alike)

    def _start(self) -> None:
        self._joined: Replica | None = None
        self._uneven: Uneven | None = None
        self._depth = 0  # of forward passes under way

    def _replica(self) -> Replica:
        """A copy joins the other ranks' copies only once it needs them."""
        if self._joined is None:
            self.device = _device_of(self.module)
            replica = self._join()
            weakref.finalize(self, replica.backward.unhook).atexit = False
            replica.steps.is_in_no_sync = not self._synchronises
            self._joined = replica
        return self._joined

    def _join(self) -> Replica:
        ranks, device, timeout_s = self.process_group, self.device, self._timeout_s
        if (job := Job.current) is None:
            group = _options.join_group(ranks, device, timeout_s, self._min_workers)
            return Replica(self.module, group, device, self._options, self._scaler)
        if torch.distributed.get_world_size(ranks) != job.size:
            raise Refused("in a job that recovers, a wrapper must have all ranks", "UNSUPPORTED")
        timeout_s = timeout_s or _options.timeout_of(ranks, device)
        return JobReplica(self.module, job, device, self._options, self._scaler, timeout_s)

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group not in (None, _options.default_process_group()):
            raise Refused("only a DataParallel of the default process group can be copied")
        dropped = dict.fromkeys(("_joined", "_uneven", "_scaler", "process_group"))
        return {k: v for k, v in (vars(self) | dropped).items() if k != "_compiled_call_impl"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)
        self._start()
        self.process_group = _options.default_process_group()

    @property
    def broadcast_buffers(self) -> bool:
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    @property
    def require_backward_grad_sync(self) -> bool:
        """no_sync() clears this. As in DDP, its value at the forward pass is what counts."""
        return self._synchronises

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._synchronises = bool(value)
        if replica := getattr(self, "_joined", None):
            replica.steps.is_in_no_sync = not value
            if self._depth:  # backward may run inside forward
                replica.backward.is_armed = self._synchronises

    @property
    def group(self) -> Group:
        """The ranks. With a gradsync group alone, this is where the rank and size come from."""
        return self._replica().public_group

    @property
    def result(self) -> Result:
        """Of the last exchange. On a GPU, reading it waits for that."""
        replica = self._replica()
        if replica.backward.current:
            replica.backward.end_unfinished()
        replica.steps.update.partial.is_unseen = False
        return replica.steps.update.result()

    def stats(self) -> Stats:
        """The statistics of the gradients' reducer."""
        return self._replica().steps.gradients.reducer.stats()

    def compare(self) -> Comparison:
        """Collective; blocks. Whether all ranks' parameters are equal, bit for bit."""
        return self._replica().compare()

    def add_weight(self, weight: float) -> None:
        """Before backward: the loss is a sum over this many tokens or samples.

        The gradients are then divided by the weight of all ranks. All ranks call it, or none.
        """
        replica = self._replica()
        # The program expects to hear of a failure from forward or backward, which repeat it.
        with contextlib.suppress(GroupFailed):
            replica.prepare()
            replica.backward.end_unfinished()
            try:
                replica.steps.add_weight(weight)
            except Refused as refusal:
                # A loop that recovers from every gradsync.Error would repeat this step for ever.
                if refusal.status == "ARGUMENT":
                    raise ValueError(str(refusal)) from None
                raise

    def skip(self) -> None:
        """Before backward: this rank's batch is bad, so no rank applies the step."""
        self._replica().steps.skips = True

    def recover(self, *state: Any, step: int = 0, catches_step: bool | None = None) -> int:
        """Collective among the ranks that are left, and those that wait to join.

        Call it once before training, and again after a gradsync.GroupFailed. Every rank gets the
        module, `state` and `step` of the rank that had got furthest, and that step is returned.
        `state` is the optimisers, and anything else with a state_dict, such as a scheduler. A
        failure that cannot be overcome is raised again.

        Backward raises a failure, and on a GPU waits for that. With `catches_step`, the program
        also catches those of optimizer.step(), and the wait moves there. Later calls keep the first
        call's choice, unless they make their own.
        """
        replica = self._replica()
        step = replica.recover(state, step)
        update = replica.steps.update
        if catches_step is not None or update.catches_step is None:
            update.catches_step = bool(catches_step)
        self.require_forward_param_sync = False
        return step

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Collective. Takes PyTorch's stock hooks, and sets the wire that does their job."""
        if self._has_hook:
            raise Refused("register_comm_hook can only be called once", "ORDER")
        if options := _options.options_for_hook(state, hook, self.process_group):
            self._options = self._options | options
            self._replica().change_options(self._options)
        self._has_hook = True

    @contextlib.contextmanager
    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Iterator[None]:
        """As in DDP, the ranks may run out of inputs at different times. It needs no process group.

        At its end, every rank gets the module of a rank that went on longest.
        """
        if not enable:
            yield
            return
        uneven = self._begin_uneven(divide_by_initial_world_size, throw_on_early_termination)
        try:
            yield
            while uneven.follow():
                pass
            uneven.post_hook(is_last_joiner=False)
        finally:
            uneven.stop()
            self.require_forward_param_sync = True

    def join_hook(self, **keywords: Any) -> Uneven:
        """For torch.distributed.algorithms.Join, which decides whether the hook is used."""
        uneven = self._begin_uneven(keywords.get("divide_by_initial_world_size", True), False)
        uneven.is_torchs = True
        return uneven

    def _begin_uneven(self, counts_all: bool, throws: bool) -> Uneven:
        self._uneven = Uneven(self._replica(), counts_all, throws, self.forward_sync_buffers)
        return self._uneven

    # A compiler may trace the module, but none of what is around it.
    @_untraced_itself
    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        inputs, keywords, state = self._before_forward(inputs, keywords)
        try:
            output = self.module(*inputs, **keywords)
        finally:
            self._leave_module(state)
        self._after_forward(output, state)
        return output

    @_internals.untraced
    def _before_forward(self, inputs: Any, keywords: Any) -> tuple[Any, Any, tuple[Any, int]]:
        if self.device_ids:
            inputs, keywords = _internals.map_tensors(
                lambda tensor: tensor.to(self.device), (inputs, keywords)
            )
        trains = torch.is_grad_enabled()
        if self._joined or (trains and any(each.requires_grad for each in self.parameters())):
            self._prepare(self._replica(), trains)
        self._depth += 1
        exchanges = self._joined.steps.exchanges if self._joined else 0
        return inputs, keywords, (_internals.set_active_ddp(self), exchanges)

    def _prepare(self, replica: Replica, trains: bool) -> None:
        backward, exchanges = replica.backward, trains and self._synchronises
        if _internals.backward_task() != -1:
            # A checkpoint is computing this forward pass again, and may have had gradients off.
            if backward.current is None:
                replica.follow_module(exchanges)
            return
        if exchanges and is_capturing(self.device):
            replica.steps.update.check_can_capture()
        if trains:
            replica.prepare()
        backward.before_forward()
        replica.follow_module(exchanges)
        broadcasts = self.forward_sync_buffers and self.require_forward_param_sync
        root = 0
        if (uneven := self._uneven) and uneven.is_active(self):
            if uneven.is_torchs and (work := Join.notify_join_context(self)):
                work.wait()
            root = uneven.announce_forward(broadcasts, exchanges)
        if broadcasts:
            replica.broadcast_buffers(root)
        if trains:
            backward.is_armed = exchanges
            backward.take_turn()

    @_internals.untraced
    def _leave_module(self, state: tuple[Any, int]) -> None:
        _internals.set_active_ddp(state[0])
        self._depth -= 1

    @_internals.untraced
    def _after_forward(self, output: Any, state: tuple[Any, int]) -> None:
        if (replica := self._joined) is None:
            return
        backward, trains = replica.backward, torch.is_grad_enabled()
        self.require_forward_param_sync = exchanges = trains and self._synchronises
        backward.keep_on_this_thread()
        if trains:
            backward.is_armed = exchanges
        if exchanges and replica.members.trains:
            counts = _internals.backward_task() == -1 and replica.steps.exchanges == state[1]
            backward.expect(tensors_in(output), counts, self.module.training)
