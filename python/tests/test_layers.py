"""gradsync.torch uses the package's public names, and PyTorch's private ones only in one file."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

SOURCES = sorted((Path(__file__).parents[1] / "gradsync/torch").glob("*.py"))


def is_private(name: str) -> bool:
    return bool(re.search(r"(^|\.)_[^_]", name))


def private_names(source: str) -> Iterator[str]:
    """Leaves out the members of the file's own classes, and the modules of gradsync.torch."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {"self", "super()", *(node.name for node in nodes if isinstance(node, ast.ClassDef))}
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in own:
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        yield from (n for n in names if is_private(n) and not n.startswith("gradsync.torch."))


def test_only_one_file_has_private_names() -> None:
    found = {path.name: list(private_names(path.read_text())) for path in SOURCES}
    assert "_current_graph_task_id" in found.pop("_internals.py")
    assert {name: names for name, names in found.items() if names} == {}
