from importlib.metadata import entry_points

import pytest
import torch
from ranks import assert_passed, cases_in


@pytest.mark.parametrize("case", cases_in("backend_cases.py"))
def test_case(case: str) -> None:
    assert_passed("backend_cases.py", case, ranks=3)


def test_it_registers_by_entry_point() -> None:
    (entry,) = entry_points(group="torch.distributed.backends", name="gradsync")
    entry.load()()
    assert "gradsync" in torch.distributed.Backend.backend_list
