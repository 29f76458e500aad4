import re

import pytest
from ranks import HERE, run_ranks


@pytest.mark.parametrize("loop", ["catches_backward", "catches_step"])
def test_a_replacement_gets_the_whole_state(loop: str) -> None:
    options = "--min-ranks", "1", "--restarts", "1"
    status, output = run_ranks(2, HERE / "surviving_rank.py", loop, options=options)
    digests = re.findall(r"digest (\w+)", output)
    assert status == 0 and len(digests) == 2 and digests[0] == digests[1], output


def test_a_job_that_shrinks_and_grows_trains_as_one_process_does() -> None:
    options = "--min-ranks", "2", "--restarts", "1"
    status, output = run_ranks(3, HERE / "elastic_rank.py", options=options)
    assert status == 0 and output.count("agrees with one process") == 3, output


def test_new_ranks_go_on_from_a_checkpoint_and_never_from_step_0() -> None:
    options = "--min-ranks", "1", "--restarts", "2"
    status, output = run_ranks(2, HERE / "restarted_rank.py", "load", options=options)
    assert status == 0 and output.count("step 4, begun at 2") == 2, output
    status, output = run_ranks(2, HERE / "restarted_rank.py", "forget", options=options)
    assert status != 0 and output.count("step 1,") == 2 and "mark_restored" in output, output


def test_ranks_leave_in_a_wait_and_in_a_recovery() -> None:
    status, output = run_ranks(4, HERE / "leaving_ranks.py", options=("--min-ranks", "2"))
    assert status == 0 and output.count("finished on 2 ranks with 3 updates") == 2, output


def test_the_example_finishes_without_rank_0() -> None:
    example = HERE.parents[1] / "examples/pytorch/fine_tune.py"
    arguments = example, "--steps", 2, "--length", 16, "--batch", 2, "--lose-rank-0"
    status, output = run_ranks(3, example, *arguments, options=("--min-ranks", "2"))
    assert status == 0 and "step 1 on 3 ranks" in output and "step 2 on 2 ranks" in output, output
