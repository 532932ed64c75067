"""The search, with real git and real pip. A rule stands in for training."""

import math
import os
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from packaging.version import Version

from runner.plan import request
from runner.triage import releases, search, target
from runner.triage.bisection import Bisection
from runner.triage.target import NoFindingError
from runner.triage.trials import Trials
from tests.support.fake_evidence import Run, ended, healthy, scaled
from tests.support.package_index import checkout, commit, git, wheel

NORMS = ("grad_norm", "measured_grad_norm")


@pytest.mark.parametrize("seed", range(200))
def test_the_change_is_inside_the_tightest_range_that_can_be_known(seed):
    rng = random.Random(seed)
    length, width = rng.randint(2, 80), rng.randint(1, 4)
    first = rng.randint(1, length - 1)
    broken = {point for point in range(1, length - 1) if rng.random() < seed % 3 * 0.2}
    probed = []

    def probe(indices):
        assert len(indices) <= width
        probed.extend(indices)
        return [None if point in broken else point >= first for point in indices]

    boundary = search.boundary(length, probe, width)
    assert boundary.before == max(set(range(first)) - broken)
    assert boundary.after == min(set(range(first, length)) - broken)
    assert len(set(probed)) == len(probed)
    if not broken and width == 1:
        assert len(probed) <= math.ceil(math.log2(length - 1))


def test_a_fault_that_comes_and_goes_is_seen():
    boundary = search.boundary(12, lambda indices: [point in (2, 3) for point in indices], width=3)
    assert boundary.before == 1
    assert boundary.after == 2
    assert boundary.reverts is not None


@pytest.mark.parametrize("culprits", [[0], [1], [6], [0, 1], [2, 5], [0, 3, 6]])
def test_the_changes_that_it_takes_are_found(culprits):
    assert search.needed(7, lambda sets: [set(culprits) <= subset for subset in sets]) == culprits


def test_a_change_that_cannot_be_tried_alone_is_not_blamed_for_that():
    assert search.needed(2, lambda sets: [None if subset == {0} else 1 in subset for subset in sets]) == [1]


def test_a_milder_fault_that_the_baseline_has_is_not_the_target():
    mild, bad = (scaled(healthy(), 1 + size, "loss") for size in (1.5e-5, 1e-4))
    run = Run().set("baseline", mild).set("candidate", bad)
    finding = target.choose(run.manifest, run.verdict())
    states = [
        finding.observe(Run(stacks=["baseline"]).set("baseline", attempt).cell()).state for attempt in (mild, bad)
    ]
    assert states == ["clear", "shows"]


def target_of(attempt, side="candidate"):
    run = Run().set(side, attempt)
    return target.choose(run.manifest, run.verdict())


@pytest.mark.parametrize(
    ("other", "state"),
    [
        (scaled(healthy(3), 0.31, *NORMS), "shows"),
        (scaled(healthy(3), 0.25, *NORMS), "unknown"),  # another fault on the same signal
        (scaled(healthy(3), 1.05, "lr.0"), "clear"),
        (healthy(3), "clear"),
        (ended("crash"), "unknown"),
        (ended("lost"), "unknown"),
    ],
)
def test_only_that_finding_counts(other, state):
    alone = Run(stacks=["baseline"]).set("baseline", other).cell()
    assert target_of(scaled(healthy(), 0.31, *NORMS)).observe(alone).state == state


def test_a_crash_is_told_from_another_by_its_words_and_not_its_numbers():
    finding = target_of(ended("crash", "KeyError: 0 at 0x12"))
    others = [ended("crash", "KeyError: 3 at 0xff"), ended("crash", "IndexError"), healthy()]
    states = [finding.observe(Run(stacks=["baseline"]).set("baseline", attempt).cell()).state for attempt in others]
    assert states == ["shows", "unknown", "clear"]


def test_with_no_finding_it_says_why():
    with pytest.raises(NoFindingError, match="no finding to investigate"):
        target_of(healthy())
    wrong = scaled(healthy(), 2, *NORMS)
    run = Run().set("baseline", wrong).set("candidate", wrong)
    with pytest.raises(NoFindingError, match="Both ends are alike"):
        target.choose(run.manifest, run.verdict())


@pytest.fixture
def index(tmp_path, monkeypatch):
    links = []
    folder = tmp_path / "simple/engine"
    folder.mkdir(parents=True)
    for version in ("1.0", "1.1", "1.2", "1.3rc1", "1.3", "1.4", "1.4+cpu", "1.9", "1.10", "2.0"):
        name = wheel(folder, "engine", version).name
        yanked = " data-yanked=why" if version == "1.2" else ""
        links.append(f'<a href="{name}"{yanked}>{name}</a>')
    (folder / "index.html").write_text(f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>")
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", folder.parent.as_uri())


def test_releases_leave_out_the_yanked_and_by_default_the_pre_releases(index):
    ends = Version("1.0"), Version("2.0")
    assert releases.between("engine", *ends, pre=False) == ["1.1", "1.3", "1.4", "1.9", "1.10"]
    assert releases.between("engine", *ends, pre=True)[:3] == ["1.1", "1.3rc1", "1.3"]


def bisected(home, baseline, changes, shows, fixed=False, **options):
    def like_the_candidate(points):
        readings = [shows(baseline | dict(pins)) for _, pins in points]
        return [None if reading is None else reading != fixed for reading in readings]

    stack_trials = SimpleNamespace(baseline=baseline, changes=changes, like_the_candidate=like_the_candidate)
    finding = target_of(scaled(healthy(), 2, *NORMS), "baseline" if fixed else "candidate")
    bisection = Bisection(finding, stack_trials, home / "trials", **options)
    return bisection.run(), bisection.notes


@pytest.mark.parametrize("upgrade", [True, False])
@pytest.mark.parametrize("begins", [True, False])
def test_a_beginning_and_a_fix_are_named_by_the_order_of_releases(index, tmp_path, upgrade, begins):
    def shows(pins):
        return (Version(pins["engine"]) >= Version("1.9")) == begins

    before, after = ({"engine": version} for version in (("1.0", "2.0") if upgrade else ("2.0", "1.0")))
    (change,), _ = bisected(tmp_path, before, {"env.IDLE": "1", **after}, shows, fixed=shows(before))
    assert change.package == "engine"
    assert change.early.name == "1.4"
    assert change.late.name == "1.9"
    assert change.begins == begins


def test_a_pair_is_named_and_broken_releases_give_a_range(index, tmp_path):
    def shows(pins):
        return None if pins["engine"] == "1.3" else "env.FAST" in pins and Version(pins["engine"]) > Version("1.3")

    changes, _ = bisected(tmp_path, {"engine": "1.0"}, {"engine": "2.0", "env.IDLE": "1", "env.FAST": "1"}, shows)
    assert [(change.package, change.early.name, change.late.name, change.untested) for change in changes] == [
        ("engine", "1.1", "1.4", ["1.3"]),
        ("env.FAST", "absent", "1", []),
    ]


def test_the_search_goes_on_from_releases_to_commits_and_into_a_merge_and_leaves_the_work_tree_alone(index, tmp_path):
    repo = checkout(tmp_path / "my repo", "0")
    git(repo, "tag", "v1.4")
    git(repo, "checkout", "-b", "feature")
    side = [commit(repo, code) for code in ("1", "2", "3 bad", "4 bad")]
    git(repo, "checkout", "main")
    git(repo, "-c", "user.name=test", "-c", "user.email=test@example.org", "merge", "--no-ff", "feature", "-m", "merge")
    commit(repo, "5 bad")
    git(repo, "tag", "v1.9")
    (repo / "code.txt").write_text("unsaved")
    before = git(repo, "status", "--porcelain"), git(repo, "show-ref")

    def shows(pins):
        if pins["engine"].startswith("git+"):
            return "bad" in git(repo, "show", f"{pins['engine'].rpartition('@')[2]}:code.txt")
        return Version(pins["engine"]) >= Version("1.9")

    (change,), notes = bisected(tmp_path, {"engine": "1.0"}, {"engine": "2.0"}, shows, repo=str(repo))
    assert change.early.name == side[1]
    assert change.late.name == side[2]
    assert change.releases.late.name == "1.9"
    assert notes == []
    assert (git(repo, "status", "--porcelain"), git(repo, "show-ref")) == before


@pytest.mark.parametrize("missing", ["large.gif", "large.py"])
def test_a_clone_may_lack_a_picture_and_no_other_file(index, tmp_path, missing):
    repo = checkout(tmp_path / "repo", "0")
    git(repo, "tag", "v1.4")
    (repo / missing).write_text("large")
    commits = [commit(repo, code) for code in ("1", "2 bad", "3 bad")]
    git(repo, "tag", "v1.9")
    blob = git(repo, "rev-parse", f"HEAD:{missing}")
    (repo / ".git/objects" / blob[:2] / blob[2:]).unlink()

    def shows(pins):
        if not pins["engine"].startswith("git+"):
            return Version(pins["engine"]) >= Version("1.9")
        address, _, revision = pins["engine"].removeprefix("git+").rpartition("@")
        git(tmp_path, "init", "--bare", revision)
        git(tmp_path / revision, "fetch", address, revision)  # as uv does
        return "bad" in git(tmp_path / revision, "show", f"{revision}:code.txt")

    (change,), notes = bisected(tmp_path, {"engine": "1.4"}, {"engine": "1.9"}, shows, repo=str(repo))
    if missing == "large.gif":
        assert change.late.name == commits[1]
    else:
        assert change.late.name == "1.9"
        assert "lacks large.py" in notes[0]


def test_a_fault_in_unsaved_changes_blames_no_commit(index, tmp_path):
    repo = checkout(tmp_path / "repo", "0")
    git(repo, "tag", "1.0")
    head = commit(repo, "1")
    (change,), notes = bisected(
        tmp_path, {"engine": "1.0"}, {"engine": str(repo)}, lambda pins: pins["engine"] == str(repo)
    )
    assert change.early.name == head
    assert change.late.name == str(repo)
    assert "No commit is to blame" in notes[0]


def test_a_trial_has_its_own_stacks_whatever_the_sweep_names(config_dir, tmp_path):
    folder = config_dir(sweep__mine='matrix: {hpz: [1, 2]}\nbaseline: {peft: "1.0"}\ncandidate: {deepspeed: "2.0"}')
    arguments = ["+sweep=mine", "candidate.env.A=b", "out=here"]
    first = request.read(arguments, [folder])
    trial = request.read(Trials(first, tmp_path, arguments).arguments_for({"deepspeed": "1.5"}, {}), [folder])
    assert [(side.pins, side.env) for side in trial.sides] == [({"deepspeed": "1.5"}, {})]
    assert replace(trial, settings=None, sides=None, arguments=()) == replace(
        first, settings=None, sides=None, arguments=()
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bisect", "+sweep=hpz"], "needs two ends"),
        (["bisect", "+sweep=hpz", "candidate.deepspeed=1", "--cell", "tiny-lama"], "matches no cell"),
        (["bisect", "+sweep=hpz", "candidate.deepspeed=1", "--signal", "los"], "Did you mean loss?"),
        (["bisect", "+sweep=hpz", "candidate.deepspeed=1", "--repo", "nowhere"], "is not a folder"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(cli, tmp_path, arguments, cause):
    status, _, err = cli(*arguments)
    assert status == 2
    assert cause in err
    assert list(tmp_path.iterdir()) == []
