"""Optimizer state in half precision is a fault, unless the config asks for it."""

from dataclasses import replace

import pytest

from runner.store.attempt import Check
from tests.support.fake_evidence import Run, healthy


@pytest.mark.parametrize(
    ("key", "outcome"), [("bf16.bf16_master_weights_and_grads", "pass"), ("torch_autocast.enabled", "regression")]
)
def test_state_in_half_precision_blocks_only_where_it_was_not_asked_for(key, outcome):
    run = Run("matrix.precision=bf16", f"matrix.ds.{key}=true")
    rounded = replace(healthy(11), checks=healthy().checks | {"state_precision": Check(12, ("mlp.weight",))})
    assert run.set("candidate", rounded).cell().outcome == outcome
