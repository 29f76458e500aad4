"""Programs for test_torch.py. Each one that takes `planted` has a race if that is true."""

import copy
import sys

import gpusim_torch
import torch
from torch import nn
from torch.testing import assert_close


def missing_wait(planted: bool) -> None:
    values, side = torch.zeros(8, device="cuda"), torch.cuda.Stream()
    if not planted:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.add_(1)
    torch.cuda.synchronize()
    assert values.tolist() == [1] * 8


def missing_record_stream(planted: bool) -> None:
    """The caching allocator hands out the freed memory, which the other stream still reads."""
    values, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        doubled = values * 2
    if not planted:
        values.record_stream(side)
    del values
    torch.zeros(8, device="cuda")
    torch.cuda.synchronize()
    assert doubled.tolist() == [2] * 8


def interleaved_columns_do_not_race() -> None:
    values = torch.zeros(3, 4, 2, device="cuda")
    torch.cuda.synchronize()
    for column in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            values[:, 1:, column].fill_(column + 1)
    torch.cuda.synchronize()
    assert values.tolist() == [[[0, 0], [1, 2], [1, 2], [1, 2]]] * 3


def training_equals_the_cpus() -> None:
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(36, 5)
    on_host, images = nn.Sequential(*layers), torch.randn(5, 3, 4, 4)
    on_gpu = copy.deepcopy(on_host).cuda()
    for model, device in ((on_host, "cpu"), (on_gpu, "cuda")):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            labels = torch.arange(5, device=device)
            nn.functional.cross_entropy(model(images.to(device)), labels).backward()
            optimizer.step()
    assert_close(on_gpu.cpu().state_dict(), on_host.state_dict())


def masks_and_rms_norm_equal_the_cpus() -> None:
    def results(device: str) -> list[torch.Tensor]:
        values = torch.arange(6.0, device=device, requires_grad=True)
        chosen = nn.functional.rms_norm(values, [6], values + 1)[values > 2]
        chosen.square().sum().backward()
        return [chosen.cpu(), values.grad.cpu()]

    assert_close(results("cuda"), results("cpu"))


def sync_batch_norms_operators_equal_batch_norm() -> None:
    values, grad = torch.randn(2, 6, 3, 2, device="cuda")
    norm = torch.nn.BatchNorm1d(3).cuda()
    norm.weight.data.normal_()
    running = torch.zeros(3, device="cuda"), torch.ones(3, device="cuda")
    wanted = norm(values.requires_grad_())
    gradients = torch.autograd.grad(wanted, [values, norm.weight, norm.bias], grad)
    values, weight, counts = values.detach(), norm.weight.detach(), torch.tensor([2, 4]).cuda() * 2
    parts = [torch.batch_norm_stats(part, norm.eps) for part in values.split([2, 4])]
    stacked = (torch.stack(each) for each in zip(*parts, strict=True))
    stats = torch.batch_norm_gather_stats_with_counts(
        values, *stacked, *running, 0.1, norm.eps, counts.float()
    )
    output = torch.batch_norm_elemt(values, weight, norm.bias.detach(), *stats, norm.eps)
    sums = torch.batch_norm_backward_reduce(grad, values, *stats, weight, True, True, True)
    of_values = torch.batch_norm_backward_elemt(
        grad, values, *stats, weight, *sums[:2], counts.int()
    )
    torch.testing.assert_close(
        [output, *running, of_values, *sums[2:]],
        [wanted, norm.running_mean, norm.running_var, *gradients],
    )


def random_numbers_follow_the_seed() -> None:
    def draw(seed: int) -> list[list[float]]:
        torch.manual_seed(seed)
        return [nn.functional.dropout(torch.ones(64, device="cuda")).tolist() for _ in range(2)]

    first, second = draw(1)
    assert set(first) == {0, 2} and first != second and draw(1) == [first, second] != draw(2)


def a_graph_computes_only_when_replayed() -> None:
    values, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values.add_(1)
    assert values.tolist() == [0] * 4
    graph.replay()
    graph.replay()
    assert values.tolist() == [2] * 4


def work_is_counted() -> None:
    def counts_of_step() -> list[int]:
        names = "kernel_launches", "cublas_calls", "host_waits", "host_polls"
        before = list(map(gpusim_torch.count, names))
        product = (values @ values).neg_().neg_()
        torch.cuda.current_stream().query()
        assert product[0, 0].item() == 4
        return [gpusim_torch.count(name) - was for name, was in zip(names, before, strict=True)]

    values = torch.ones(4, 4, device="cuda")
    counts_of_step()  # this loads the kernels
    # item() copies to pinned memory, and then waits.
    assert (counts := counts_of_step()) == [2, 1, 1, 1], counts


if __name__ == "__main__":
    if sys.argv[1:]:
        globals()[sys.argv[1]](planted=True)
    else:
        missing_wait(planted=False)
        missing_record_stream(planted=False)
        interleaved_columns_do_not_race()
        training_equals_the_cpus()
        masks_and_rms_norm_equal_the_cpus()
        sync_batch_norms_operators_equal_batch_norm()
        random_numbers_follow_the_seed()
        a_graph_computes_only_when_replayed()
        work_is_counted()
