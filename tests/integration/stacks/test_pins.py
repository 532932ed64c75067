"""Resolving version pins into a baseline and its candidates."""

import pytest

from runner.errors import UsageError
from runner.stacks import cache, prepare
from tests.support.package_index import wheel
from tests.support.stack_builds import DEFAULTS, build, read_specs, value


def test_the_default_stack_takes_the_build_of_torch_that_pip_would():
    (ready,) = build()
    assert ready.stack.versions == {"engine": "1.0", "helper": "2.0", "torch": "2.0+cpu"}
    assert value(ready, "VERSION", "torch") == "2.0+cpu"


def test_the_candidate_keeps_every_version_that_it_need_not_change():
    baseline, kept, moved = (ready.stack for ready in build("candidate.engine=1.2,1.10"))
    assert baseline.differences(kept) == {"engine": ("1.0", "1.2")}
    assert baseline.differences(moved) == {"engine": ("1.0", "1.10"), "helper": ("2.0", "3.0")}


def test_a_named_pin_overrides_a_dependant_with_a_warning():
    baseline, candidate = build("baseline.trainer=1.0", "candidate.engine=1.2")
    assert baseline.stack.warnings == []
    assert value(candidate, "VERSION") == "1.2"
    assert candidate.stack.warnings == ["trainer 1.0 asks for engine<1.1, and gets 1.2."]


def test_an_override_that_leaves_the_stack_unable_to_import_is_refused(index):
    wheel(index, "engine", "1.3", "helper>=2", code="import helper\nif helper.VERSION < '2': raise ImportError('old')")
    with pytest.raises(UsageError, match=r"cannot be installed together.*asks for helper>=2.*ImportError: old"):
        build("baseline.engine=1.3", "baseline.helper=1.0")


def test_latest_is_resolved_once_and_a_stored_lock_keeps_it(index):
    first = build("candidate.engine=latest")
    wheel(index, "engine", "1.11", "torch")
    again = prepare.from_locks(read_specs("candidate.engine=latest"), [ready.stack for ready in first], say=print)
    assert value(again[1], "VERSION") == "1.10"
    assert value(build("candidate.engine=latest")[1], "VERSION") == "1.11"


def test_a_default_torch_that_does_not_exist_is_refused():
    with pytest.raises(UsageError, match=r"stack\.torch=2\.05 does not exist"):
        prepare.from_pins(read_specs(), DEFAULTS | {"torch": "2.05"}, False, say=print)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["candidate.engine=1.5"],
            "candidate.engine=1.5 does not exist on the package index. The nearest: 1.2 or 1.10",
        ),
        (["candidate.engin=1.0"], "Did you mean candidate.engine"),
        (["baseline.engine=1.10", "baseline.rival=1.0"], "engine=1.10 and baseline.rival=1.0 cannot be installed"),
        (["candidate.engine=1.0"], "allow_same=true"),
        (["candidate.engine=git+file:///nowhere@main"], "cannot be fetched or built"),
    ],
)
def test_pins_that_cannot_be_met_are_refused_before_anything_is_built(arguments, message):
    with pytest.raises(UsageError, match=message):
        build(*arguments)
    assert not (cache.root() / "environments").exists()


def test_a_candidate_may_equal_its_baseline_when_allowed_or_differ_only_in_a_variable():
    assert len(build("candidate.engine=1.0", allow_same=True)) == 2
    baseline, candidate = build("candidate.env.MY_TOKEN=planted")
    assert candidate.environment.variables["MY_TOKEN"] == "planted"
    assert "planted" not in candidate.stack.model_dump_json()
    assert list(baseline.stack.differences(candidate.stack)) == ["$MY_TOKEN"]
