"""Tells the library where this Python environment keeps NVIDIA's libraries. It loads none."""

import os
import re
import sys

# Where NVIDIA's packages for each major version of CUDA put the runtime, cuBLAS and NCCL.
_LAYOUTS = {"12": ("cuda_runtime", "cublas", "nccl"), "13": ("cu13", "nccl")}


def _pytorchs_major(sites: list[str]) -> str | None:
    """Importing PyTorch would take seconds, so this reads the file that holds its versions."""
    for site in sites:
        try:
            with open(os.path.join(site, "torch", "version.py"), "rb") as file:
                found = re.search(rb"^cuda\b.*= *['\"](\d+)\.", file.read(), re.MULTILINE)
        except OSError:
            continue
        return found[1].decode() if found else None
    return None


def announce_directories() -> None:
    """Uses a variable, since that also reaches the command. src/base/library.c reads it."""
    sites = [os.path.realpath(site) for site in sys.path if isinstance(site, str) and site]
    # Changing PyTorch's release leaves the packages of the other major version installed.
    packages = _LAYOUTS.get(_pytorchs_major(sites) or "") or (*_LAYOUTS["12"], *_LAYOUTS["13"])
    directories = [f"{site}/nvidia/{package}/lib" for site in sites for package in packages]
    if os.path.isdir(f"{sys.prefix}/conda-meta"):
        directories.append(f"{sys.prefix}/lib")
    usable = (name for name in directories if ":" not in name and os.path.isdir(name))
    os.environ["GRADSYNC_PYTHON_LIBRARIES"] = ":".join(dict.fromkeys(usable))
