"""The order of an upgrade's search, and its ranges. A rule stands in for training."""

import random

import pytest

from runner.errors import UsageError
from runner.plan import request
from runner.triage.upgrade import ranges, search

RELEASES = {"deepspeed": ["4", "3", "2"], "transformers": ["9", "8"], "accelerate": ["6"]}


def searched(rule, releases=RELEASES, width=1):
    """The answer, and the distinct sets that were tried, in order."""
    tried = []

    def qualifies(sets):
        assert len(sets) <= width
        tried.extend(moves for moves in sets if moves not in tried)
        return [rule(moves) for moves in sets]

    return search.newest_set(releases, qualifies, width), tried


def test_one_run_is_enough_where_the_newest_of_all_qualify():
    answer, tried = searched(lambda moves: True)
    assert answer == {"deepspeed": "4", "transformers": "9", "accelerate": "6"}
    assert tried == [answer]


def test_a_good_release_is_found_between_bad_ones():
    answer, _ = searched(lambda moves: moves.get("deepspeed") in (None, "3"))
    assert answer == {"deepspeed": "3", "transformers": "9", "accelerate": "6"}


def test_releases_that_work_only_together_are_found_beside_a_package_that_must_stay():
    def rule(moves):
        return "deepspeed" not in moves and ("transformers" in moves) == ("accelerate" in moves)

    answer, _ = searched(rule)
    assert answer == {"transformers": "9", "accelerate": "6"}


def test_a_release_is_tried_again_once_the_package_that_it_needs_has_moved():
    def rule(moves):
        needs_are_met = "deepspeed" not in moves or "transformers" in moves
        return needs_are_met and moves.get("transformers") != "9" and "accelerate" not in moves

    answer, _ = searched(rule)
    assert answer == {"deepspeed": "4", "transformers": "8"}


def test_of_two_releases_that_exclude_each_other_deepspeeds_is_taken():
    answer, _ = searched(lambda moves: (moves.get("deepspeed"), moves.get("transformers")) != ("4", "9"))
    assert answer == {"deepspeed": "4", "transformers": "8", "accelerate": "6"}


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_faults_the_answer_was_run_and_each_newer_release_failed_beside_it(seed):
    def rule(moves):
        return random.Random(f"{seed} {sorted(moves.items())}").random() < 0.3

    answer, tried = searched(rule, width=1 + seed % 3)
    assert not answer or (answer in tried and rule(answer))
    for package, versions in RELEASES.items():
        for version in versions:
            if version > answer.get(package, "0"):
                assert answer | {package: version} in tried
                assert not rule(answer | {package: version})


def ranges_of(*arguments):
    return ranges.read(request.read(arguments, needs_cells=False).sides[1:])


@pytest.mark.parametrize(
    ("typed", "allowed"),
    [
        ("<=0.19", ["0.18.2", "0.18.10", "0.19.0"]),
        (">0.18.2, <0.20", ["0.18.10", "0.19.0", "0.19.1"]),
        ("!=0.19.*", ["0.18.2", "0.18.10", "0.20.0"]),
        ("0.18.*", ["0.18.2", "0.18.10"]),
        ("0.18.10,0.20.0", ["0.18.10", "0.20.0"]),
        ("==0.19.1", ["0.19.1"]),
        ("latest", ["0.18.2", "0.18.10", "0.19.0", "0.19.1", "0.20.0"]),
    ],
)
def test_a_range_reads_as_pip_reads_it_and_a_list_as_a_run_does(typed, allowed):
    read = ranges_of(f"candidate.deepspeed={typed}")
    releases = ["0.18.2", "0.18.10", "0.19.0", "0.19.1", "0.20.0"]
    assert [release for release in releases if read.allows("deepspeed", release)] == allowed


def test_torch_moves_only_if_named_and_other_keys_go_to_every_set():
    assert list(ranges_of().allowed) == ["deepspeed", "transformers", "accelerate"]
    read = ranges_of("candidate.torch=<3", "candidate.env.A=1,2", "candidate.accelerate=git+https://example.org/a@main")
    assert list(read.allowed) == ["deepspeed", "transformers", "torch"]
    assert read.fixed == {"accelerate": "git+https://example.org/a@main", "env.A": "1,2"}


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("candidate.deepspeed=<=x", "is not a range"),
        ("candidate.deepspeed=<0.19,0.20.1", "is not a range"),
        ("candidate.deepspeed=latest,0.19", "has 2 values"),
        ("candidate.image=example.org/new:1", "Use baseline.image="),
    ],
)
def test_a_mistake_in_a_range_is_refused(typed, cause):
    with pytest.raises(UsageError, match=cause):
        ranges_of(typed)


def test_a_folder_of_other_files_is_refused_and_keeps_its_requirements(cli, tmp_path):
    (tmp_path / "requirements.txt").write_text("mine")
    status, _, err = cli("upgrade", "+sweep=hpz", "out=.")
    assert status == 2
    assert "holds files that are not a run" in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_run_that_is_given_a_range_points_to_upgrade(cli):
    status, _, err = cli("+sweep=hpz", "candidate.deepspeed=<=0.19")
    assert status == 2
    assert "Only `upgrade` takes one" in err
