#!/usr/bin/env python3
"""usage: check_layers.py ROOT

Fails if a file of the library or the command includes a header from outside its own layer and
those below it.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each layer, with the layers directly below it. A file's layer is its directory.
BELOW = {
    "include/gradsync": [],
    "src/base": ["include/gradsync"],
    "src/net": ["src/base"],
    "src/rules": ["src/base"],
    "src/safetensors": ["src/base"],
    "src/bootstrap": ["src/net", "src/rules"],
    "src/control": ["src/bootstrap"],
    "src/membership": ["src/bootstrap"],
    "cuda": ["src/rules"],
    "src/backend": ["src/control"],
    "src/backend/cuda/runtime": ["src/backend", "cuda"],
    "src/backend/cuda/comm": ["src/backend/cuda/runtime"],
    "src/backend/cuda/reducer": ["src/backend/cuda/comm"],
    "src/backend/cuda": ["src/backend/cuda/reducer"],
    "src/backend/host/kernels": ["src/rules"],
    "src/backend/host": ["src/backend", "src/backend/host/kernels"],
    "src/core/group": ["src/backend", "src/membership"],
    "src/core/reducer": ["src/core/group"],
    "src/core/recovery": ["src/core/reducer"],
    "src/core/checkpoint": ["src/core/group", "src/safetensors"],
    "src/core/snapshot": ["src/core/checkpoint"],
    "src/cli/common": ["src/core/reducer"],
    "src/cli/layout": ["src/cli/common", "src/safetensors"],
    "src/cli/measure": ["src/cli/layout"],
    "src/cli/bench": ["src/cli/measure"],
    "src/cli/check": ["src/cli/measure"],
    "src/cli/plan": ["src/cli/measure"],
    "src/cli/run": ["src/cli/measure"],
    "src/cli/status": ["src/cli/common"],
    "src/cli": ["src/cli/bench", "src/cli/check", "src/cli/plan", "src/cli/run", "src/cli/status"],
}
# The directories whose layer has another name.
BELONGS_TO = {"src/control/hub": "src/control"}
SEARCH_PATH = ["src", "include", ".", "cuda", "tests"]
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.MULTILINE)


def layer_of(file: Path) -> str:
    return BELONGS_TO.get(str(file.parent), str(file.parent))


def may_include(layer: str, other: str) -> bool:
    return layer == other or any(may_include(lower, other) for lower in BELOW[layer])


def find_header(root: Path, file: Path, name: str) -> Path | None:
    for directory in [file.parent, *map(Path, SEARCH_PATH)]:
        header = (root / directory / name).resolve()
        if header.is_file() and header.is_relative_to(root):
            return header.relative_to(root)
    return None


def problems(root: Path) -> Iterator[str]:
    paths = sorted([*root.glob("src/**/*"), *root.glob("cuda/**/*")])
    files = [path.relative_to(root) for path in paths if path.suffix in (".c", ".h", ".cu", ".cuh")]
    if not files:
        yield f"{root} has no sources"
    for file in files:
        layer = layer_of(file)
        if layer not in BELOW:
            yield f"{file}: {layer} is not among the layers in {Path(__file__).name}"
            continue
        for bracket, name in INCLUDE.findall((root / file).read_text(encoding="utf-8")):
            header = find_header(root, file, name)
            if header is None:
                if bracket == '"':
                    yield f"{file}: cannot find {name}"
            elif not may_include(layer, layer_of(header)):
                yield f"{file}: includes {header}, which is not in or below {layer}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit("\n".join(problems(Path(sys.argv[1]).resolve())) or 0)
