import pytest
from ranks import assert_passed, cases_in


@pytest.mark.parametrize("case", cases_in("survival_cases.py"))
def test_case(case: str) -> None:
    assert_passed("survival_cases.py", case, ranks=1)
