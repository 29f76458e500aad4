"""The "gradsync" backend of torch.distributed: it checks each call, and picks a group for it."""

from __future__ import annotations

import os
import socket
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from gradsync import GroupFailed, Op, Refused, id_create
from gradsync.torch import _tensors
from gradsync.torch._collectives import Collectives, Tensors, op_name
from gradsync.torch._internals import with_private_methods
from gradsync.torch._work import CudaLane, HostLane

_CPU = torch.device("cpu")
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

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._rank, self._size, self._timeout_s = rank, size, timeout.total_seconds()
        self._name = self._description = ""
        # A store outlives destroy_process_group(), and still holds the earlier group's keys.
        self._store = dist.PrefixStore(f"gradsync{store.add(f'groups of {rank}', 1)}", store)
        self._lanes: Lanes = {}
        self._store.set(f"host of {rank}", socket.gethostname())
        if rank == 0:
            hosts = {self._await(f"host of {other}", other) for other in range(size)}
            self._store.set("machines", str(len(hosts)))
        self._on_one_machine = int(self._await("machines", 0)) == 1
        if self._on_one_machine or not torch.cuda.is_available():
            self._lane(_CPU)

    def _await(self, key: str, rank: int) -> bytes:
        """The store's own waits do not see Ctrl-C."""
        start = time.monotonic()
        while not self._store.check([key]):
            waited = time.monotonic() - start
            if waited > self._timeout_s:
                message = f"timed out after {self._timeout_s:g} s waiting for rank {rank} to join"
                raise GroupFailed(message, "TIMEOUT")
            for lane in self._lanes.values():
                lane.group.check()
            time.sleep(min(0.1, 0.001 + waited / 10))
        return bytes(self._store.get(key))

    def _lane(self, device: torch.device) -> HostLane | CudaLane:
        # Host memory cannot span machines, so CPU tensors then pass through the GPU.
        if device == _CPU and not self._on_one_machine and torch.cuda.is_available():
            used = self._lanes.get("cuda")
            device = used.device if used else torch.device("cuda", torch.cuda.current_device())
        if device.type not in self._lanes:
            key = f"id for {device.type}"
            if self._rank == 0:
                self._store.set(key, id_create())
            place = self._await(key, 0), self._rank, self._size
            group = _tensors.join(device, place, self._timeout_s)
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
        self, outputs: Tensors, inputs: Tensors, task: Callable[[Collectives], object]
    ) -> Any:
        tensors = [*outputs, *inputs]
        for tensor in tensors:
            _tensors.check_plain("a tensor", tensor)
            if tensor.device != tensors[0].device:
                raise Refused(
                    f"one collective got tensors on {tensors[0].device} and {tensor.device}"
                )
        lane = self._lane(tensors[0].device if tensors else _CPU)
        collectives = Collectives(lane.group, lane.device)

        def run() -> None:
            task(collectives)

        return lane.submit(run, tensors, list(outputs))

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
        return self._submit(tensors, [], _each(Collectives.all_reduce, pairs))

    def reduce(self, tensors: Any, opts: Any = None) -> Any:
        tensor = _one("reduce", tensors).data
        op, root = _op(opts, tensor), self._check_root(opts)
        return self._submit([tensor], [], lambda run: run.all_reduce(tensor, op, root))

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:
        tensor, root = _one("broadcast", tensors).data, self._check_root(opts)
        return self._submit([tensor], [], lambda run: run.broadcast(tensor, root))

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Any:
        bare = isinstance(input_tensors, torch.Tensor)
        outputs = [t.data for t in (output_tensors if bare else _one("all_gather", output_tensors))]
        tensor = _one("all_gather", input_tensors).data
        self._check_parts("all_gather", outputs, tensor, whole=False)
        return self._submit(outputs, [tensor], lambda run: run.all_gather(outputs, tensor))

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Any:
        tensor, outputs, root = _one("gather", input_tensors).data, [], self._check_root(opts)
        if root == self._rank:
            outputs = [output.data for output in _one("gather", output_tensors)]
            self._check_parts("gather", outputs, tensor, whole=False)
        return self._submit(outputs, [tensor], lambda run: run.gather(outputs, tensor, root))

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Any:
        output, inputs, root = _one("scatter", output_tensors).data, [], self._check_root(opts)
        if root == self._rank:
            inputs = [tensor.data for tensor in _one("scatter", input_tensors)]
            self._check_parts("scatter", inputs, output, whole=False)
        return self._submit([output], inputs, lambda run: run.scatter(output, inputs, root))

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Any:
        output = _one("reduce_scatter", output_tensors).data
        inputs = [tensor.data for tensor in _one("reduce_scatter", input_tensors)]
        self._check_parts("reduce_scatter", inputs, output, whole=False)
        op = _op(opts, output)
        return self._submit([output], inputs, lambda run: run.reduce_scatter(output, inputs, op))

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        pairs = [([whole.data], part.data) for whole, part in zip(outputs, inputs, strict=True)]
        for pair in pairs:
            self._check_parts("all_gather_into_tensor", *pair, whole=True)
        return self._submit(outputs, inputs, _each(Collectives.all_gather, pairs))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        calls = [
            (part.data, [whole.data], _op(opts, part))
            for part, whole in zip(outputs, inputs, strict=True)
        ]
        for part, wholes, _ in calls:
            self._check_parts("reduce_scatter_tensor", wholes, part, whole=True)
        return self._submit(outputs, inputs, _each(Collectives.reduce_scatter, calls))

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
        return self._submit(outputs, inputs, lambda run: run.all_to_all(*call))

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
        if isinstance(lane := self._lanes.get("cuda"), CudaLane) and self._on_one_machine:
            lane.submit(lane.group.barrier, [], [])
        return self._submit([], [], Collectives.barrier)

    # These are the names in earlier versions of PyTorch.
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    send = _refusal("send")
    recv = recv_anysource = _refusal("recv")
    allgather_coalesced = _refusal("all_gather_coalesced")
    monitored_barrier = _refusal("monitored_barrier; its barrier names late ranks already")
    coalesce = _refusal("coalescing on a device")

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

    def backend_for(self, device: torch.device) -> ProcessGroup:
        return self

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
    supports_splitting = supports_coalescing = False


def register() -> None:
    dist.Backend.register_backend("gradsync", ProcessGroup, devices=["cpu", "cuda"])
