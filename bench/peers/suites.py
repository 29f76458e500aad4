"""What is compared with what."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

MODELS = ["resnet50", "densenet201", "bert_base", "gpt2_124m"]
SMALL_MESSAGE = "4 KiB"
# The variables that set a job apart. CUDA's own default is 8 connections.
JOB_VARIABLES = {
    "gradsync": {"CUDA_DEVICE_MAX_CONNECTIONS": "8"},
    # A job of its own, since a group that has allocated registers the staging of later reducers.
    "allocated": {"CUDA_DEVICE_MAX_CONNECTIONS": "8"},
    "one connection": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"},
    "blocking": {"CUDA_DEVICE_MAX_CONNECTIONS": "8", "NCCL_COMM_BLOCKING": "1"},
}


@dataclass(frozen=True)
class Method:
    label: str
    job: str
    requests: tuple[str, ...]  # if there are several, the fastest while warming up is kept
    repetitions: int = 1
    less: str | None = None  # the method whose time is not this one's doing
    charted: bool = True
    clock: str = "seconds"  # or "host_seconds", which stops when the calls have returned


@dataclass(frozen=True)
class Ratio:
    """The best of `slower` over `faster`."""

    label: str
    slower: tuple[str, ...]
    faster: str
    at_least: float | None = None  # for make gpu-check
    meaningless: str | None = None  # why it is skipped on this machine
    traffic: float = 1  # the bytes that `faster` moves over `slower`'s, for a ratio of bandwidths


@dataclass
class Table:
    title: str
    ranks: int
    dtype: str
    layouts: list[str]
    methods: list[Method]
    ratios: list[Ratio] = field(default_factory=list)


def sizes(request: str, *values: str) -> tuple[str, ...]:
    return tuple(f"{request}={value}" for value in values)


def labels(*methods: Method) -> tuple[str, ...]:
    return tuple(method.label for method in methods)


OURS = Method("gradsync", "gradsync", ("step",))
OURS_CLIP = Method("gradsync, clipping", "gradsync", ("clip",))
ALLOCATED = Method("gradsync, allocated", "gradsync", ("allocated-step",))
ALLOCATED_CLIP = Method("gradsync, allocated, clipping", "gradsync", ("allocated-clip",))
AUTOGRAD = Method("autograd alone, taken off DDP", "torch", ("autograd",), charted=False)
DDP = Method("DDP", "torch", ("ddp",), less=AUTOGRAD.label)
VIEWS = Method("DDP, bucket views", "torch", ("views",), less=AUTOGRAD.label)
BATCHED = Method("DDP, batched_grad_copy", "torch", ("batched",), less=AUTOGRAD.label)
DDP_CLIP = Method("DDP and clip_grad_norm_", "torch", ("ddp+clip",), less=AUTOGRAD.label)
FLOOR = Method("one in-place pass", "gradsync", ("one-pass",))


def mpi_methods(mpis: list[str]) -> list[Method]:
    """Each MPI is a job, named by its version."""
    return [
        method
        for mpi in mpis
        for method in (
            Method(f"{mpi}, in place", mpi, sizes("pieces", "256K", "1M", "4M")),
            Method(f"{mpi}, buckets", mpi, sizes("packed", "256K", "1M", "4M", "25M")),
        )
    ]


def host_ratios(mpi: list[Method]) -> list[Ratio]:
    return [
        Ratio("gradsync / allocated", labels(OURS), ALLOCATED.label),
        Ratio("best MPI / allocated", labels(*mpi), ALLOCATED.label),
        Ratio("best MPI / gradsync", labels(*mpi), OURS.label),
        Ratio("DDP / allocated", labels(DDP), ALLOCATED.label),
        Ratio("DDP / gradsync", labels(DDP), OURS.label),
        Ratio("DDP with views / gradsync", labels(VIEWS), OURS.label),
    ]


def small_message_table(mpis: list[str]) -> Table:
    call = Method("gradsync_all_reduce", "gradsync", ("all-reduce",), 5000)
    step = Method("gradsync, a reducer's step", "gradsync", ("step",), 5000)
    allocated = replace(ALLOCATED, label="the same, allocated", repetitions=5000)
    mpi = [Method(f"{name}, MPI_Allreduce", name, ("pieces=4K",), 5000) for name in mpis]
    ratios = [
        Ratio("best MPI / gradsync_all_reduce", labels(*mpi), call.label),
        Ratio("best MPI / step", labels(*mpi), step.label),
    ]
    methods = [call, step, allocated, *mpi]
    return Table("Latency, 2 ranks, F32", 2, "f32", [SMALL_MESSAGE], methods, ratios)


def host_tables(layouts: list[str], mpis: list[str], cores: int) -> dict[str, Table]:
    def plain(ranks: int, dtype: str, chosen: list[str]) -> Table:
        # MPICH spins while it waits, so ranks that share a core would only time the scheduler.
        mpi = mpi_methods([name for name in mpis if ranks <= cores or "MPICH" not in name])
        methods = [OURS, ALLOCATED, *mpi, VIEWS, DDP, AUTOGRAD]
        title = f"{ranks} ranks, {dtype.upper()}"
        return Table(title, ranks, dtype, chosen, methods, host_ratios(mpi))

    main = plain(2, "f32", layouts)
    main.methods[2:2] = [FLOOR]
    main.methods[-1:-1] = [OURS_CLIP, ALLOCATED_CLIP, DDP_CLIP]
    main.ratios += [
        Ratio("allocated / one pass", labels(ALLOCATED), FLOOR.label),
        Ratio("gradsync / one pass", labels(OURS), FLOOR.label),
        Ratio("clipping: DDP / allocated", labels(DDP_CLIP), ALLOCATED_CLIP.label),
        Ratio("clipping: DDP / gradsync", labels(DDP_CLIP), OURS_CLIP.label),
    ]
    return {
        "f32": main,
        "bf16": plain(2, "bf16", layouts[::2]),
        "latency": small_message_table(mpis),
        "4": plain(4, "f32", layouts[:1]),
        "8": plain(8, "f32", layouts[:1]),
    }


IN_PLACE_SWEEP = [
    Method(f"in_place_bytes {size}", "gradsync", sizes("in-place", size), charted=False)
    for size in ("256K", "2M", "8M", "max")
]


def launch_table(layouts: list[str], gpus: int) -> Table:
    """NCCL makes a thread for each non-blocking launch, but only if there are several ranks."""
    blocking = Method("gradsync, NCCL_COMM_BLOCKING=1", "blocking", ("step",))
    calls, blocking_calls = (
        replace(method, label=f"{method.label}: in calls", charted=False, clock="host_seconds")
        for method in (OURS, blocking)
    )
    shared = "two ranks that share a GPU take turns on it" if gpus == 1 else None
    ratios = [
        Ratio("in calls: non-blocking / blocking", labels(calls), blocking_calls.label),
        Ratio("non-blocking / blocking", labels(OURS), blocking.label, meaningless=shared),
    ]
    allocated = replace(ALLOCATED, job="allocated")
    allocated_calls = replace(
        calls, label=f"{allocated.label}: in calls", job=allocated.job, requests=allocated.requests
    )
    ratios += [
        Ratio("in calls: plain / allocated", labels(calls), allocated_calls.label),
        Ratio("plain / allocated", labels(OURS), allocated.label, meaningless=shared),
    ]
    methods = [calls, blocking_calls, allocated_calls]
    methods += [] if shared else [OURS, blocking, allocated]
    return Table("Launches on 2 ranks, F32", 2, "f32", layouts[:1], methods, ratios)


def gpu_tables(layouts: list[str], gpus: int) -> dict[str, Table]:
    deferred = Method("gradsync, defer_scale", "gradsync", ("defer-scale",))
    grouped = Method("grouped ncclAllReduce", "gradsync", ("grouped",))
    flatten = Method("flatten", "gradsync", ("flatten",), 10)
    unflatten = Method("unflatten", "gradsync", ("unflatten",), 10)
    each = Method("a copy per tensor", "gradsync", ("copy-each",), 10)
    copy = Method("one device-to-device copy", "gradsync", ("copy",), 10)
    int8 = Method("quantise and restore", "gradsync", ("int8-shards",), charted=False)
    # Each of the two kernels moves a tile of F32 and its record; a copy moves two tiles.
    int8_traffic = 2 * (4096 + 1040) / (2 * 4096)
    eight = Method("beside backward, 8 connections", "gradsync", ("overlap",), charted=False)
    one = Method("beside backward, 1 connection", "one connection", ("overlap",), charted=False)
    steps = [OURS, deferred, BATCHED, VIEWS, DDP, OURS_CLIP, DDP_CLIP, AUTOGRAD]
    steps += [*IN_PLACE_SWEEP, eight, one]
    ratios = [
        Ratio("best DDP / gradsync", labels(DDP, VIEWS, BATCHED), OURS.label),
        Ratio("clipping: DDP / gradsync", labels(DDP_CLIP), OURS_CLIP.label),
        Ratio("1 connection / 8", labels(one), eight.label),
        Ratio("best in_place_bytes / default", labels(*IN_PLACE_SWEEP), OURS.label, 0.95),
    ]
    alone = [
        Ratio("DDP / gradsync", labels(DDP), OURS.label, 2),
        Ratio("copy / flatten", labels(copy), flatten.label, 0.9),
        Ratio("copy / unflatten", labels(copy), unflatten.label, 0.9),
        Ratio("bandwidth: 8-bit wire / copy", labels(copy), int8.label, 0.8, traffic=int8_traffic),
    ]
    together = [Ratio("grouped NCCL / defer_scale", labels(grouped), deferred.label, 1)]
    copies = [flatten, unflatten, int8, each, copy]
    tables = {
        "1": Table("1 GPU, F32", 1, "f32", layouts, steps + copies, alone + ratios),
        "launches": launch_table(layouts, gpus),
    }
    if gpus > 1:
        allocated = replace(ALLOCATED, job="allocated")
        beside = Method(
            "beside backward, allocated", "allocated", ("allocated-overlap",), charted=False
        )
        together += [
            Ratio("gradsync / allocated", labels(OURS), allocated.label),
            Ratio("beside backward: plain / allocated", labels(eight), beside.label),
        ]
        title, methods = f"{gpus} GPUs, F32", [*steps, grouped, allocated, beside]
        tables["all"] = Table(title, gpus, "f32", layouts, methods, together + ratios)
    return tables
