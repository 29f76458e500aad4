"""The verdicts on a GPU run's figures, from made-up times, since gpusim has none."""

import unittest

import figures
import suites
from render import Column, Series

TIMES = {
    "gradsync": 1.0,
    "DDP": 3.5,
    "autograd alone, taken off DDP": 1.0,
    "one device-to-device copy": 0.9,
    "flatten": 0.95,
    "unflatten": 1.2,
    "quantise and restore": 1.25,
    "beside backward, 8 connections": 2.0,
    "beside backward, 1 connection": 3.0,
    "in_place_bytes 256K": 1.1,
    "in_place_bytes 2M": 0.8,
    "in_place_bytes 8M": 1.0,
    "in_place_bytes max": 1.3,
    "gradsync: in calls": 0.3,
    "gradsync, NCCL_COMM_BLOCKING=1: in calls": 0.1,
    "gradsync, NCCL_COMM_BLOCKING=1": 0.5,
}


def judge(gpus, layouts=("a",), simulated=False):
    """Only the layout `a` has times."""
    tables = list(suites.gpu_tables(list(layouts), gpus).values())
    column = Column("a", {label: Series("", [seconds]) for label, seconds in TIMES.items()})
    return "\n".join(figures.judge(tables, [(table, [column]) for table in tables], simulated))


class Figures(unittest.TestCase):
    def test_one_gpu(self):
        lines = judge(1)
        for line in (
            "met 1 GPU, F32, DDP / gradsync: a 2.50; at least 2",
            "met 1 GPU, F32, copy / flatten: a 0.95",
            "MISSED 1 GPU, F32, copy / unflatten: a 0.75",
            "met 1 GPU, F32, bandwidth, 8-bit wire / copy: a 0.90; at least 0.8",
            "MISSED 1 GPU, F32, best in_place_bytes / default: a 0.80",
            "measured 1 GPU, F32, best in_place_bytes: 2M for the kernels alone",
            "measured 1 GPU, F32, 1 connection / 8: a 1.50",
            "skipped 1 GPU, F32, clipping, DDP / gradsync: not measured",
            "measured Launches on 2 ranks, F32, in calls, non-blocking / blocking: a 3.00",
            "skipped Launches on 2 ranks, F32, non-blocking / blocking: two ranks that share",
        ):
            self.assertIn(line, lines)

    def test_two_gpus_time_whole_blocking_steps(self):
        self.assertIn(
            "measured Launches on 2 ranks, F32, non-blocking / blocking: a 2.00", judge(2)
        )

    def test_a_limit_is_not_met_by_some_of_the_layouts(self):
        self.assertIn("skipped 1 GPU, F32, copy / flatten: not every", judge(1, ("a", "b")))

    def test_gpusim_judges_nothing(self):
        self.assertEqual(
            {line.split()[0] for line in judge(1, simulated=True).splitlines()}, {"skipped"}
        )


if __name__ == "__main__":
    unittest.main()
