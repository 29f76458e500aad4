"""ElasticSampler in a healthy job. test_recovery.py loses ranks."""

import collections
import itertools
import random
import warnings
from typing import Any

import torch
import torch.distributed as dist
from ranks import raises
from torch.utils.data import DataLoader
from torch_support import RANK, SIZE, init_process_group, mlp

from data_parallel.support import wrap
from gradsync import Group, Refused
from gradsync.torch import ElasticSampler


def alone(*arguments: Any, **keywords: Any) -> ElasticSampler:
    return ElasticSampler(Group.local(), *arguments, **keywords)


def case_a_steps_samples_do_not_depend_on_the_ranks() -> None:
    groups = Group.for_threads(3)
    for count, size in (1, 4), (7, 7), (10, 4), (9, 2), (257, 64), (1000, 333):
        whole = alone(count, size)
        parts = [ElasticSampler(group, count, size) for group in groups]
        for epoch in range(2):
            steps = range(epoch * whole.steps_per_epoch, (epoch + 1) * whole.steps_per_epoch)
            batches = [whole.indices(step) for step in steps]
            assert sorted(itertools.chain(*batches)) == list(range(count))
            assert all(len(batch) == size for batch in batches[:-1])
            for step, batch in zip(steps, batches, strict=True):
                assert [part.indices(step) for part in parts] == [batch[r::3] for r in range(3)]
    assert [alone(5, 3, shuffle=False).indices(step) for step in (1, 2)] == [[3, 4], [0, 1, 2]]


def case_the_samplers_order_is_fixed_and_even() -> None:
    before = random.getstate(), torch.get_rng_state().tolist()
    # Checkpoints hold only a step, so no release may change these.
    assert alone(10, 10).indices(0) == [9, 3, 2, 5, 7, 4, 1, 6, 8, 0]
    assert alone(10**18, 2, seed=1).indices(10**20 // 6) == [792996320812044585, 51463653067938882]
    assert alone(10, 10).indices(1) != alone(10, 10).indices(0) != alone(10, 10, seed=1).indices(0)
    assert before == (random.getstate(), torch.get_rng_state().tolist())
    sampler = alone(3, 3)
    orders = collections.Counter(tuple(sampler.indices(epoch)) for epoch in range(300))
    assert len(orders) == 6 and all(30 < count < 70 for count in orders.values()), orders


def case_the_sampler_pads_an_empty_share_only_if_asked() -> None:
    sampler = ElasticSampler(wrap(mlp()).group, 5, 4, shuffle=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exact = list(itertools.islice(sampler.from_step(1), 2))
        loader = DataLoader(range(5), batch_sampler=sampler.from_step(1, pad=True))
    assert exact == [[] if RANK else [4], [RANK, RANK + 2]]
    assert ["pad=True" in str(each.message) for each in caught] == [True] * RANK
    assert [each.tolist() for each in itertools.islice(loader, 2)] == [[4], exact[1]]


def case_batches_from_before_a_recovery_are_refused() -> None:
    model = wrap(mlp())
    shares = ElasticSampler(model.group, 8, 4).from_step(0)
    batches = iter(DataLoader(range(8), batch_sampler=shares, num_workers=1))
    next(batches)
    model.recover()
    with raises("make a new DataLoader", RuntimeError):
        next(batches)


def case_the_sampler_takes_a_process_group() -> None:
    for backend in "gloo", "gradsync":
        init_process_group(backend)
        try:
            assert (
                ElasticSampler(dist.group.WORLD, 9, 5).indices(3)
                == (alone(9, 5).indices(3)[RANK::SIZE])
            )
        finally:
            dist.destroy_process_group()


def case_the_sampler_refuses_bad_arguments() -> None:
    for name, call in {
        "group is of type NoneType": lambda: ElasticSampler(None, 4, 2),
        "num_samples is 0": lambda: alone(0, 2),
        "global_batch is 2.5": lambda: alone(4, 2.5),
        "seed is None": lambda: alone(4, 2, seed=None),
        "shuffle is 'no'": lambda: alone(4, 2, shuffle="no"),
        "step is -1": lambda: alone(4, 2).indices(-1),
        "step is -2": lambda: alone(4, 2).from_step(-2),
    }.items():
        with raises(name, Refused):
            call()
