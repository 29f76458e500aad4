"""gradsync for PyTorch. Importing this registers the "gradsync" backend of torch.distributed."""

import torch

# This compares releases alone, so that a container's 2.8.0a0 counts as 2.8.
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 8):
    raise ImportError(
        f"gradsync.torch needs PyTorch 2.8 or later, but {torch.__file__} is {torch.__version__}; "
        "run pip install --upgrade torch"
    )

from gradsync.torch import _backend
from gradsync.torch._data_parallel import DataParallel
from gradsync.torch._sampler import ElasticSampler
from gradsync.torch._snapshots import restore, snapshot

__all__ = ["DataParallel", "ElasticSampler", "restore", "snapshot"]

_backend.register()
