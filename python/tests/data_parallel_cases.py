"""gradsync.torch.DataParallel on two ranks, against gradients computed by one process.

The cases are in data_parallel/.
"""

import gc

import torch
from data_parallel.support import having_cores
from ranks import main


def start_afresh() -> None:
    torch.autograd.set_multithreading_enabled(True)
    gc.collect()


if __name__ == "__main__":
    with having_cores(64):
        main(globals(), start_afresh)
