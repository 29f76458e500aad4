"""The "gradsync" backend of torch.distributed: it checks each call, and picks a group for it."""

from __future__ import annotations

import functools
import os
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from gradsync import Group, GroupFailed, Op, Refused, id_create
from gradsync.torch import _job, _tensors
from gradsync.torch._collectives import Collectives, Tensors, op_name
from gradsync.torch._internals import profiled, with_private_methods, wrap_rendezvous
from gradsync.torch._journal import Call
from gradsync.torch._work import CudaLane, HostLane, has_cuda_lane

_CPU = torch.device("cpu")
_POINT_TO_POINT = 'give those ranks a group of their own, with new_group(backend="nccl") or "gloo"'
Lanes = dict[str, HostLane | CudaLane]


def _close(lanes: Lanes, process: int) -> None:
    if os.getpid() == process:
        for lane in lanes.values():
            lane.close()


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise Refused(f"the gradsync backend does not support {name}", "UNSUPPORTED")

    return refuse


def _each(collective: Callable[..., None], calls: list[Any]) -> Callable[[Collectives], None]:
    def task(run: Collectives) -> None:
        for arguments in calls:
            collective(run, *arguments)

    return task


def _on(lane: HostLane | CudaLane, task: Callable[[Collectives], object]) -> Callable[[], Any]:
    return functools.partial(task, Collectives(lane.group, lane.device))


def _op(options: Any, tensor: torch.Tensor) -> Op:
    op = dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    return op_name(op, tensor.dtype)


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


def _one(name: str, items: Any) -> Any:
    """A ProcessGroup takes a list with an item for each device, or the item itself."""
    if isinstance(items, torch.Tensor):
        return items
    if len(items) != 1:
        raise Refused(f"{name} got {len(items)} tensors, but a rank has one device")
    return items[0]


@with_private_methods
class ProcessGroup(dist.ProcessGroup):
    """Holds a host group if all ranks share a machine, and a CUDA group from its first use."""

    bound_device_id: torch.device | None

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._place, self._timeout_s = (rank, size), timeout.total_seconds()
        self._name = self._description = ""
        self._lanes: Lanes = {}
        self._store = store
        self._meet()

    @property
    def _rank(self) -> int:
        return self._place[0]

    @property
    def _size(self) -> int:
        return self._place[1]

    def _meet(self) -> None:
        if self._rank == 0:
            self._gather_ranks()
        else:
            self._answer_rank_0()
        self._on_one_machine = int(self._await_rank_0("machines")) == 1
        if self._on_one_machine or not torch.cuda.is_available():
            self._lane(_CPU)

    # A store outlives destroy_process_group() and torchrun's restarts, and then holds the keys of
    # earlier groups. So rank 0 makes up a prefix, and sends it to a key that each rank has made up.

    def _gather_ranks(self) -> None:
        shared, prefix, hosts = self._store, uuid.uuid4().hex, {socket.gethostname().encode()}
        self._store = dist.PrefixStore(prefix, shared)
        missing = set(range(1, self._size))
        for _ in self._polls(lambda: min(missing)):
            for rank in sorted(missing):
                if self._store.check([f"host of {rank}"]):
                    hosts.add(bytes(self._store.get(f"host of {rank}")))
                    missing.remove(rank)
                elif shared.check([f"inbox of {rank}"]):
                    shared.set(shared.get(f"inbox of {rank}").decode(), prefix)
            if not missing:
                break
        self._store.set("machines", str(len(hosts)))

    def _answer_rank_0(self) -> None:
        inbox = uuid.uuid4().hex
        self._store.set(f"inbox of {self._rank}", inbox)
        self._store = dist.PrefixStore(self._await_rank_0(inbox).decode(), self._store)
        self._store.set(f"host of {self._rank}", socket.gethostname())

    def _polls(self, awaited: Callable[[], int]) -> Iterator[None]:
        """Paces a wait for another rank, since the store's own waits do not see Ctrl-C."""
        start = time.monotonic()
        while (waited := time.monotonic() - start) <= self._timeout_s:
            yield
            for lane in self._lanes.values():
                lane.group.check()
            time.sleep(min(0.1, 0.001 + waited / 10))
        message = f"timed out after {self._timeout_s:g} s waiting for rank {awaited()} to join"
        raise GroupFailed(message, "TIMEOUT")

    def _await_rank_0(self, key: str) -> bytes:
        for _ in self._polls(lambda: 0):
            if self._store.check([key]):
                break
        return bytes(self._store.get(key))

    def _bind(self, device: torch.device | None) -> None:
        if device and device.type == "cuda" and device.index is not None:
            self.bound_device_id = self.bound_device_id or device

    def _own_gpu(self) -> torch.device:
        if used := self._lanes.get("cuda"):
            return used.device
        return self.bound_device_id or torch.device("cuda", torch.cuda.current_device())

    def _join(self, device: torch.device, **options: Any) -> Group:
        key = f"id for {device.type}"
        if self._rank == 0:
            self._store.set(key, id_create())
        place = self._await_rank_0(key), self._rank, self._size
        return _tensors.join(device, place, **options)

    def _lane(self, device: torch.device) -> HostLane | CudaLane:
        # Host memory cannot span machines, so CPU tensors then pass through the GPU.
        if device == _CPU and not self._on_one_machine and torch.cuda.is_available():
            device = self._own_gpu()
        if device.type not in self._lanes:
            # Wrappers follow the lanes' work, but lanes do not follow each other's.
            is_alone = not has_cuda_lane()
            group = self._join(device, timeout_s=self._timeout_s, orders_launches=is_alone)
            self._lanes[device.type] = (
                HostLane(group) if device == _CPU else CudaLane(group, device)
            )
            # Finalizers run last first, so at exit the queued work ends before its group does.
            weakref.finalize(self, _close, self._lanes, os.getpid())
        lane = self._lanes[device.type]
        if lane.device != device:
            raise Refused(f"a tensor is on {device}, but this rank's group is on {lane.device}")
        return lane

    def _submit(
        self, name: str, outputs: Tensors, inputs: Tensors, task: Callable[[Collectives], object]
    ) -> Any:
        tensors = [*outputs, *inputs]
        for tensor in tensors:
            _tensors.check_plain("a tensor", tensor)
            if tensor.device != tensors[0].device:
                raise Refused(
                    f"one collective got tensors on {tensors[0].device} and {tensor.device}"
                )

        def start() -> Any:
            if name == "barrier":
                self._end_work_on_gpu(task)
            lane = self._lane(tensors[0].device if tensors else _CPU)
            return lane.submit(_on(lane, task), tensors, list(outputs))

        return profiled(f"gradsync:{name}", lambda: self._start(name, outputs, inputs, start))

    def _start(self, name: str, outputs: Tensors, inputs: Tensors, start: Callable[[], Any]) -> Any:
        return start()

    def _end_work_on_gpu(self, barrier: Callable[[Collectives], object]) -> None:
        """As with NCCL, the work on the current stream ends before a barrier does."""
        if self._on_one_machine and (lane := self._lanes.get("cuda")):
            lane.submit(_on(lane, barrier), [], [])
        elif self._on_one_machine and torch.cuda.is_initialized():
            _tensors.await_current_stream(self._own_gpu(), self._lane(_CPU).group)

    def _check_parts(self, name: str, parts: Tensors, part: torch.Tensor, whole: bool) -> None:
        """`parts` is a tensor like `part` for each rank or, if `whole`, one for them all."""
        wanted = [part.numel() * self._size] if whole else [part.numel()] * self._size
        counts = [tensor.numel() for tensor in parts]
        if counts != wanted:
            raise Refused(f"{name} got tensors of {counts} elements, but needs {wanted}")
        for tensor in parts:
            if tensor.dtype != part.dtype:
                raise Refused(f"{name} got tensors of {part.dtype} and {tensor.dtype}")

    def _check_root(self, options: Any) -> int:
        root = _root(options)
        if not 0 <= root < self._size:
            raise Refused(f"the root is {root}, but the ranks are 0 to {self._size - 1}")
        return root

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        return self.allreduce_coalesced([_one("all_reduce", tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        pairs = [(tensor.data, _op(opts, tensor)) for tensor in tensors]
        return self._submit("all_reduce", tensors, [], _each(Collectives.all_reduce, pairs))

    def reduce(self, tensors: Any, opts: Any = None) -> Any:
        tensor = _one("reduce", tensors).data
        op, root = _op(opts, tensor), self._check_root(opts)
        return self._submit("reduce", [tensor], [], lambda run: run.all_reduce(tensor, op, root))

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:
        tensor, root = _one("broadcast", tensors).data, self._check_root(opts)
        return self._submit("broadcast", [tensor], [], lambda run: run.broadcast(tensor, root))

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Any:
        bare = isinstance(input_tensors, torch.Tensor)
        outputs = [t.data for t in (output_tensors if bare else _one("all_gather", output_tensors))]
        tensor = _one("all_gather", input_tensors).data
        self._check_parts("all_gather", outputs, tensor, whole=False)
        return self._submit(
            "all_gather", outputs, [tensor], lambda run: run.all_gather(outputs, tensor)
        )

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Any:
        tensor, outputs, root = _one("gather", input_tensors).data, [], self._check_root(opts)
        if root == self._rank:
            outputs = [output.data for output in _one("gather", output_tensors)]
            self._check_parts("gather", outputs, tensor, whole=False)
        return self._submit(
            "gather", outputs, [tensor], lambda run: run.gather(outputs, tensor, root)
        )

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Any:
        output, inputs, root = _one("scatter", output_tensors).data, [], self._check_root(opts)
        if root == self._rank:
            inputs = [tensor.data for tensor in _one("scatter", input_tensors)]
            self._check_parts("scatter", inputs, output, whole=False)
        return self._submit(
            "scatter", [output], inputs, lambda run: run.scatter(output, inputs, root)
        )

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Any:
        output = _one("reduce_scatter", output_tensors).data
        inputs = [tensor.data for tensor in _one("reduce_scatter", input_tensors)]
        self._check_parts("reduce_scatter", inputs, output, whole=False)
        op = _op(opts, output)
        return self._submit(
            "reduce_scatter", [output], inputs, lambda run: run.reduce_scatter(output, inputs, op)
        )

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        pairs = [([whole.data], part.data) for whole, part in zip(outputs, inputs, strict=True)]
        for pair in pairs:
            self._check_parts("all_gather_into_tensor", *pair, whole=True)
        return self._submit("all_gather", outputs, inputs, _each(Collectives.all_gather, pairs))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        calls = [
            (part.data, [whole.data], _op(opts, part))
            for part, whole in zip(outputs, inputs, strict=True)
        ]
        for part, wholes, _ in calls:
            self._check_parts("reduce_scatter_tensor", wholes, part, whole=True)
        return self._submit(
            "reduce_scatter", outputs, inputs, _each(Collectives.reduce_scatter, calls)
        )

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [input], opts)

    def reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def _exchange(
        self, outputs: Tensors, output_counts: list[int], inputs: Tensors, input_counts: list[int]
    ) -> Any:
        for tensors, counts in ((outputs, output_counts), (inputs, input_counts)):
            total = sum(tensor.numel() for tensor in tensors)
            if len(counts) != self._size or sum(counts) != total or min(counts) < 0:
                message = f"cannot split {total} elements into {counts} for {self._size} ranks"
                raise Refused(f"all_to_all {message}")
        if len(dtypes := {str(tensor.dtype) for tensor in (*outputs, *inputs)}) > 1:
            raise Refused(f"all_to_all got tensors of {' and '.join(sorted(dtypes))}")
        call = [t.data for t in outputs], output_counts, [t.data for t in inputs], input_counts
        return self._submit("all_to_all", outputs, inputs, lambda run: run.all_to_all(*call))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        output_counts, input_counts = ([t.numel() for t in side] for side in (outputs, inputs))
        return self._exchange(outputs, output_counts, inputs, input_counts)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Any:
        output_counts, input_counts = (
            [rows * t.shape[1:].numel() for rows in sizes or [len(t) // self._size] * self._size]
            for t, sizes in ((output, output_split_sizes), (input, input_split_sizes))
        )
        return self._exchange([output], output_counts, [input], input_counts)

    def barrier(self, opts: Any = None) -> Any:
        self._bind(getattr(opts, "device", None))
        limit_s = getattr(opts, "timeout", timedelta()).total_seconds()
        timeouts = (limit_s if limit_s > 0 else self._timeout_s), self._timeout_s
        return self._submit("barrier", [], [], lambda run: run.barrier(*timeouts))

    # These are the names in earlier versions of PyTorch.
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    send = _refusal(f"send; {_POINT_TO_POINT}")
    recv = recv_anysource = _refusal(f"recv; {_POINT_TO_POINT}")
    allgather_coalesced = _refusal("all_gather_coalesced")
    monitored_barrier = _refusal("monitored_barrier; its barrier names late ranks already")
    coalesce = _refusal("coalescing on a device")

    def set_timeout(self, timeout: timedelta) -> None:
        """Applies to the calls that follow."""
        self._timeout_s = timeout.total_seconds()
        for lane in self._lanes.values():
            lane.submit(functools.partial(lane.group.set_timeout, self._timeout_s), [], [])

    def abort(self) -> None:
        for lane in self._lanes.values():
            lane.group.abort("the process group was aborted")

    def shutdown(self) -> None:
        _close(self._lanes, os.getpid())

    # PyTorch keeps these in a group's C++ backends, of which this one has none.
    def getBackendName(self) -> str:
        return "gradsync"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def device_types(self) -> list[torch.device]:
        """Across machines CPU tensors share the GPU's order, so another thread may not use them."""
        names = ["cpu"] if self._on_one_machine or "cpu" in self._lanes else []
        return [torch.device(name) for name in names + ["cuda"] * torch.cuda.is_available()]

    def backend_for(self, device: torch.device) -> ProcessGroup:
        self._bind(device)  # this call is all that a new group learns of `device_id`
        return self

    get_backend = backend_for
    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
    supports_splitting = supports_coalescing = False


class _GroupOfJob(ProcessGroup):
    """In a job that recovers. After a recovery it makes its lanes anew, when it needs them."""

    def __init__(self, job: _job.Job, options: Any) -> None:
        self._job, self._seats = job, list(options.global_ranks_in_group)
        self._key = f"{options.group_id} {self._seats}"
        super().__init__(None, options.group_rank, options.group_size, options.timeout)
        job.members.add(self)
        job.needs_every_seat |= bool(self._seats)

    def _meet(self) -> None:
        self._on_one_machine = self._job.on_one_machine

    @property
    def _rank(self) -> int:
        return self._place[0] if self._seats else self._job.rank

    @property
    def _size(self) -> int:
        return self._place[1] if self._seats else self._job.size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    getRank, getSize = rank, size

    @property
    def recoveries(self) -> int:
        return self._job.group.recoveries

    def disconnect(self) -> None:
        _close(self._lanes, os.getpid())
        self._lanes.clear()

    def _lane(self, device: torch.device) -> HostLane | CudaLane:
        self._meet()  # a replacement may be on another machine
        return super()._lane(device)

    def _join(self, device: torch.device, **options: Any) -> Group:
        job = self._job
        if not self._seats:
            return job.join_all(device, **options)
        return job.join_some(device, self._seats, f"{self._key} {device.type}", **options)

    def _start(self, name: str, outputs: Tensors, inputs: Tensors, start: Callable[[], Any]) -> Any:
        route, has_all = self._job.route, self._seats in ([], list(range(self._job.seats)))
        return route(Call(name, outputs, inputs, has_all, start)) if route else start()

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if not self._seats:
            self._job.group.set_timeout(self._timeout_s)

    def abort(self) -> None:
        self._job.group.abort("a process group was aborted")

    def shutdown(self) -> None:
        super().shutdown()
        if not self._seats:
            self._job.close()


def _create(options: Any, _: object) -> ProcessGroup:
    rank, size, timeout = options.group_rank, options.group_size, options.timeout
    job = _job.Job.current if dist.is_initialized() else _job.start(rank, size, timeout)
    return _GroupOfJob(job, options) if job else ProcessGroup(options.store, rank, size, timeout)


def register() -> None:
    dist.Backend.register_backend("gradsync", _create, extended_api=True, devices=["cpu", "cuda"])
    wrap_rendezvous(_job.rendezvous)
