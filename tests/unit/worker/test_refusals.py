"""Which errors of a library are a skip, and which a crash."""

import runpy

import pytest

from runner.worker.compat import refusals

KEYS = ["data_types.param_dtype", "torch_autocast.enabled"]


@pytest.fixture
def raised(tmp_path):
    """The error of a statement that stands in a package, and is called by a function of the given name."""

    def run(statement, caller="initialize", package="deepspeed"):
        file = tmp_path / package / "module.py"
        file.parent.mkdir()
        file.write_text(f"def inner():\n    {statement}\n\ndef {caller}():\n    inner()\n")
        with pytest.raises(Exception) as caught:
            runpy.run_path(str(file))[caller]()
        return caught.value

    return run


@pytest.mark.parametrize(
    ("statement", "caller"),
    [
        ("assert False, 'this is only supported with stage 3'", "initialize"),
        ("raise ValueError('Muon and reduce scatter cannot be used together')", "step"),
        ("assert False, 'param_dtype conflicts with the precision'", "initialize"),
        ("assert False, 'choose one of amp and torch_autocast'", "initialize"),
        ("import a_package_for_one_feature", "step"),
        ("raise ImportError('please install apex')", "initialize"),
    ],
)
def test_a_refusal_is_one_only_in_a_cell_that_sets_keys(raised, statement, caller):
    error = raised(statement, caller)
    assert refusals.is_refusal_of_keys(error, KEYS)
    assert not refusals.is_refusal_of_keys(error, [])


@pytest.mark.parametrize(
    ("statement", "caller", "package"),
    [
        ("assert False, 'the partition has 3 elements, expected 4'", "initialize", "deepspeed"),
        ("assert False, 'the hook is already enabled'", "initialize", "deepspeed"),
        ("assert False", "initialize", "deepspeed"),
        ("None + 1", "initialize", "deepspeed"),  # Python's own message has the word "unsupported"
        ("{}['param_dtype']", "initialize", "deepspeed"),
        ("assert False, 'param_dtype has changed'", "step", "deepspeed"),
        ("from json import a_name_that_has_moved", "initialize", "deepspeed"),
        ("import json.a_module_that_has_moved", "initialize", "deepspeed"),
        ("raise ValueError('this is not supported')", "initialize", "torch"),
    ],
)
def test_any_other_error_is_a_crash(raised, statement, caller, package):
    assert not refusals.is_refusal_of_keys(raised(statement, caller, package), KEYS)


@pytest.mark.parametrize(
    ("package", "message", "expected"),
    [
        ("peft", "Target modules q_proj not found in the base model", True),
        ("peft", "the shapes do not match", False),
        ("transformers", "a weight was not found in the base model", False),
    ],
)
def test_only_peft_can_say_that_an_adapter_does_not_fit(raised, package, message, expected):
    assert refusals.peft_finds_no_layer(raised(f"raise ValueError('{message}')", package=package)) == expected
