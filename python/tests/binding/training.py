"""Collectives, steps, splits, shards, DiLoCo and checkpoints."""

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist
from ranks import skip_if
from torch_support import RANK, SIZE, init_process_group

import gradsync
from binding.support import (
    DIRECTORY,
    MEMORY,
    ON_GPU,
    adopt,
    committed,
    get,
    join,
    mean,
    put,
    refused,
    same,
    values,
    zeros,
)

RANKS = range(SIZE)
SHARD = slice(4 * RANK, min(4 * RANK + 4, 10))  # of 10 elements on three ranks


def case_collectives() -> None:
    everyone = np.stack([values(SIZE, 2, rank=rank) for rank in RANKS])
    with join() as group:
        assert group.is_distributed and group.status() == "OK"
        assert group.device == (torch.cuda.current_device() if ON_GPU else -1)
        assert not ON_GPU or gradsync.device_count() == torch.cuda.device_count()
        averaged, largest, copied, scattered, gathered = (put(everyone[RANK]) for _ in range(5))
        group.sync_gradients(averaged)
        group.all_reduce(largest, "max")
        group.broadcast(copied, 2)
        group.reduce_scatter(scattered, "sum")
        group.all_gather(gathered)
        same(averaged, everyone.mean(0))
        same(largest, everyone.max(0))
        same(copied, everyone[2])
        same(scattered[RANK], everyone.sum(0)[RANK])
        same(gathered, [everyone[rank, rank] for rank in RANKS])
        received = put(np.zeros(SIZE * RANK, np.int64))
        sent = put(np.repeat(10 * RANK + np.arange(SIZE), RANKS))
        group.all_to_all(sent, RANKS, received, [RANK] * SIZE)
        same(received, np.repeat(10 * np.arange(SIZE) + RANK, RANK))
        word = bytearray(b"%d" % RANK * 3)
        group.broadcast_host(word, 1)
        assert word == b"111"


def case_joining_by_id() -> None:
    id = bytearray(gradsync.id_create() if RANK == 0 else 256)
    with gradsync.Group.from_env() as first:
        first.broadcast_host(id)
    with gradsync.Group.from_id(bytes(id), -RANK % SIZE, SIZE, MEMORY) as group:
        assert group.rank == [0, 2, 1][RANK] and group.all_reduce_scalars([RANK], "sum") == [3]


def case_joining_by_nccl() -> None:
    skip_if(not ON_GPU, "the CPU has no NCCL")
    init_process_group("nccl")
    dist.all_reduce(zeros(1))
    torch.cuda.synchronize()
    comm = dist.group.WORLD._get_backend(torch.device("cuda"))._comm_ptr()
    with gradsync.Group.from_nccl(comm) as group:
        assert group.rank == RANK and group.all_reduce_scalars([RANK], "sum") == [3]
    dist.destroy_process_group()


def case_a_clipped_step() -> None:
    with join() as group:
        first, second = put(values(2, 3)), put(values(5, seed=1))
        grads = committed(group, first, second, clip_norm=0.5)
        grads.ready(1)
        grads.finish()
        norm = np.hypot(np.linalg.norm(mean(2, 3)), np.linalg.norm(mean(5, seed=1)))
        result = grads.result()
        assert norm > 0.5 and result.apply and result.used == (True, True)
        same(result.norm, norm)
        same(first, mean(2, 3) * 0.5 / norm)
        same(second, mean(5, seed=1) * 0.5 / norm)
        verdict = get(adopt(grads.verdict()))
        assert verdict.view(np.int32)[0] == 1
        same(verdict[1], norm)
        assert grads.compare()
        second[0] = RANK == 2
        comparison = grads.compare()
        assert not comparison and '"t1" on rank 2' in comparison.difference
        grads.replan()
        assert grads.bucket(0).tensors == (1, 0) and grads.bucket(0).size_bytes == 44
        stats = grads.stats()
        assert (stats.exchanges, stats.payload_bytes, stats.world_size) == (1, 44, SIZE)


def case_weights_absence_and_counters() -> None:
    with join() as group:
        used, unused = put(values(4)), put(values(2))
        grads = committed(group, used, unused, defer_scale=True)
        grads.set_loss_scale(2)
        for exchange in (False, True):
            grads.set_exchange(exchange)
            grads.add_weight(RANK + 1)
            grads.absent(1)
            grads.finish()
            state = grads.state()
            assert state.pending_updates == (not exchange, 0) and state.should_sync(1) != exchange
            assert (state.weighted, state.weight) == ((False, 0) if exchange else (True, RANK + 1))
        result = grads.result()
        assert (result.weight, result.used) == (12, (True, False))
        same(get(used) * result.scale, SIZE * mean(4) / 24)
        grads.set_exchange(False)
        grads.finish()
        grads.mark_synced()
        assert grads.state() == gradsync.State(3, 3, (0, 0), loss_scale=2)
        if RANK == 1:
            grads.skip()
        grads.finish()
        assert grads.result().skipped


def case_flatten_and_unflatten() -> None:
    with join() as group:
        first, second, flat = put(values(3)), put(values(2, seed=1)), zeros(5)
        grads = committed(group, first, second)
        grads.flatten(0, flat, 2)
        grads.unflatten(0, flat, 3)
        same(flat, 2 * np.concatenate([values(3), values(2, seed=1)]))
        same(second, 6 * values(2, seed=1))
        with refused("bucket 0 has 5 elements of f32, but the array has 3"):
            grads.flatten(0, first)


def case_split() -> None:
    with join() as group:
        assert group.split(-1) is None
        with refused("color is 4294967296"):
            group.split(2**32)
        part, data = group.split(RANK % 2, -RANK, "pairs"), put(values(4))
        assert (part.rank, part.num_workers) == [(1, 2), (0, 1), (0, 2)][RANK]
    with part:  # it outlives its parent
        committed(part, data).finish()
        same(data, values(4) if RANK == 1 else (values(4, rank=0) + values(4, rank=2)) / 2)


def case_one_norm_for_a_model_in_parts() -> None:
    with join() as parts, parts.split(RANK) as replicas:
        own, shared = put(values(4)), put(values(2, rank=0, seed=1))
        grads = gradsync.Reducer(replicas, clip_norm=1, model_group=parts)
        grads.add("own", own)
        grads.add("shared", shared)
        if RANK > 0:
            grads.exclude_from_norm(1)
        grads.commit()
        grads.finish()
        whole = [values(2, rank=0, seed=1), *(values(4, rank=rank) for rank in RANKS)]
        norm = np.linalg.norm(np.concatenate(whole))
        same(grads.result().norm, norm)
        same(own, values(4) / norm)
        parts.close()
        with refused("the model_group is closed"):
            grads.finish()


def case_sharded() -> None:
    with join() as group:
        grad, weight = put(values(10)), put(values(10, rank=0, seed=1))
        grads, weights = (committed(group, each, sharded=True) for each in (grad, weight))
        assert grads.shard(0) == (SHARD.start, SHARD.stop - SHARD.start)
        grads.finish()
        weight[SHARD] -= 0.1 * grad[SHARD]
        weights.gather()
        same(weight, values(10, rank=0, seed=1) - 0.1 * mean(10))


def case_separate_shards() -> None:
    """Two layers take turns in one buffer."""
    with join() as group:
        buffer, shards = zeros(10), [zeros(SHARD.stop - SHARD.start) for _ in range(2)]
        layers = gradsync.Reducer(group, separate_shards=True)
        for id, shard in enumerate(shards):
            layers.add(f"layer {id}", buffer)
            with refused(f'shard of tensor "layer {id}" has {len(shard)} elements'):
                layers.bind_shard(id, zeros(1))
            layers.bind_shard(id, shard)
            layers.end_bucket()
        layers.commit()
        for id in range(2):
            buffer[:] = put(values(10, seed=id))
            layers.ready(id)
            layers.await_(id)
        layers.finish()
        for id, shard in enumerate(shards):
            same(shard, mean(10, seed=id)[SHARD])
            layers.prefetch(id)
            layers.await_(id)
            same(buffer, mean(10, seed=id))


def case_diloco() -> None:
    """Each round has a new reducer, so the momentum must come through the saved state."""
    theta, momentum, saved = values(6, rank=0, seed=9), np.zeros(6), None
    options = {"sync_every": 2, "outer_rate": 0.7, "outer_momentum": 0.9}
    with join() as group:
        weight = put(values(6, seed=9))
        for round in range(3):
            with committed(group, weight, **options) as outer:
                if saved:
                    outer.load(saved)
                else:
                    outer.broadcast()
                for step in range(2):
                    weight -= put(values(6, seed=2 * round + step))
                    outer.finish()
                    assert outer.result().exchanged == (step == 1)
                saved = outer.save()
            change = mean(6, seed=2 * round) + mean(6, seed=2 * round + 1)
            momentum = 0.9 * momentum + change
            theta = theta - 0.7 * (change + 0.9 * momentum)
            same(weight, theta)


def case_checkpoints() -> None:
    """Another program reads the file, and another number of ranks loads it."""
    path, moment = DIRECTORY / "state.safetensors", values(2, 5, rank=0, seed=1)
    with join() as group:
        state = {
            "weight": put(values(2, 3, rank=0)),
            "moment": gradsync.Shard(put(moment.ravel()[SHARD]), (2, 5)),
            "step": np.array(7),
        }
        group.checkpoint_save(path, state)
        file = safetensors.numpy.load_file(path)
        assert file["step"].shape == () and file["step"] == 7
        np.testing.assert_equal([file["weight"], file["moment"]], [values(2, 3, rank=0), moment])
        with group.split(RANK // 2) as part:
            count = 10 // part.num_workers
            weights, shard, step = gradsync.Reducer(part), zeros(count), np.array(0)
            weights.add("weight", weight := zeros(2, 3))
            state = dict([weights.tensor(0)], moment=gradsync.Shard(shard, (2, 5)), step=step)
            part.checkpoint_load(path, state)
            same(weight, file["weight"])
            same(shard, moment.ravel()[part.rank * count :][:count])
            assert step == 7
        with refused("has 3 elements, but this rank's shard has [42]"):
            group.checkpoint_load(path, {"moment": gradsync.Shard(zeros(3), (2, 5))})
        with refused("missing.safetensors"):
            group.checkpoint_load(DIRECTORY / "missing.safetensors", {"step": step})
        with refused("null character"):
            group.checkpoint_save(f"{path}\0.new", {"step": step})


def case_snapshots() -> None:
    path, moment = DIRECTORY / "snapshot.safetensors", values(2, 5, rank=0, seed=1)
    with join() as group:
        weight, shard, step = zeros(2, 3), zeros(len(moment.ravel()[SHARD])), np.array(0)
        restored = {"weight": weight, "moment": gradsync.Shard(shard, (2, 5)), "step": step}
        assert group.snapshot_restore(restored) is False
        taken = {
            "weight": put(values(2, 3, rank=0)),
            "moment": gradsync.Shard(put(moment.ravel()[SHARD]), (2, 5)),
            "step": np.array(7),
        }
        group.snapshot_take(taken)
        group.snapshot_save(path)
        assert group.snapshot_restore(restored) is True
        same(weight, values(2, 3, rank=0))
        same(shard, moment.ravel()[SHARD])
        assert step == 7
        group.snapshot_wait()
        np.testing.assert_equal(safetensors.numpy.load_file(path)["moment"], moment)
        group.snapshot_save(DIRECTORY / "missing" / "snapshot.safetensors")
        with refused("No such file"):
            group.snapshot_wait()


def case_a_first_recovery_broadcasts() -> None:
    with join() as group:
        weight, step = put(values(4)), np.array([RANK + 5])
        assert group.recover({"weight": weight, "step": step}) == gradsync.Recovery(0, 0, 0)
        same(weight, values(4, rank=0))
        assert step == 5
