import pytest
from ranks import HERE, assert_passed, cases_in, run_ranks, skip_if
from torch.distributed.fsdp import FSDPModule


@pytest.mark.parametrize("case", cases_in("survival_cases.py"))
def test_case(case: str) -> None:
    assert_passed("survival_cases.py", case, ranks=1)


def test_fsdp2_alone() -> None:
    """For older releases of PyTorch, whose FSDP2 has no call that forgets a failed pass."""
    case = "fsdp2_survives_with_the_same_bits"
    skip_if(hasattr(FSDPModule, "reset_iter_state"), "it is among the cases")
    status, output = run_ranks(1, HERE / "survival_cases.py", case)
    assert status == 0 and f"[passed {case}]" in output, output
