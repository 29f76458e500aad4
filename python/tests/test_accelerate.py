import os
import subprocess
import sys

import pytest
from ranks import HERE, RUNNER, assert_passed, cases_in


@pytest.mark.parametrize("case", cases_in("accelerate_cases.py"))
def test_case(case: str) -> None:
    assert_passed("accelerate_cases.py", case)


def test_one_process_needs_no_launcher() -> None:
    command, settings = [RUNNER, f"{HERE}/accelerate_alone.py"], {"PYTHON": sys.executable}
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)
