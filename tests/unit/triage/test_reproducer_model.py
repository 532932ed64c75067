"""The reproducer's script loads its model by the same rules as the worker."""

import ast
import re
from types import SimpleNamespace

import pytest

from runner.protocol import model_loading
from runner.scheduler import workloads
from runner.triage import target
from runner.triage.reproducer import folder
from tests.support.fake_evidence import Run, healthy, scaled
from tests.support.model_configs import FACTS

DROPOUTS = {
    "attention_dropout": 0.1,
    "resid_pdrop": 0.1,
    "layerdrop": 0.1,
    "router_jitter_noise": 0.1,
    "drop_path_rate": 0.2,
}
OTHER_FLOATS = {"initializer_range": 0.02, "rms_norm_eps": 1e-6}


class FakeConfig(SimpleNamespace):
    def to_dict(self):
        return dict(vars(self))


def arguments_of_from_pretrained(transformers_version):
    """Runs the script's `load_model` against a stand-in for transformers."""
    run = Run().set("candidate", scaled(healthy(), 2, "loss"))
    finding = target.choose(run.manifest, run.verdict())
    spec = workloads.of(run.plan).cell("candidate", finding.cell, run.evidence).spec
    script = ast.parse(folder.render_script(finding, spec, FACTS, None))
    functions = [node for node in script.body if getattr(node, "name", None) in ("adjust", "load_model")]

    transformers = SimpleNamespace(
        __version__=transformers_version,
        AutoConfig=SimpleNamespace(from_pretrained=lambda *_, **__: FakeConfig(**DROPOUTS, **OTHER_FLOATS)),
        AutoModelForCausalLM=SimpleNamespace(
            from_pretrained=lambda _, **arguments: SimpleNamespace(modules=list, train=lambda: arguments)
        ),
    )
    names = {"re": re, "transformers": transformers, "DTYPE": "float32", "MODEL": "model"}
    exec(ast.unparse(functions), names)
    return names["load_model"]()


def test_dropout_is_turned_off_and_other_values_stay():
    config = arguments_of_from_pretrained("4.57.1")["config"]
    assert config.to_dict() == dict.fromkeys(DROPOUTS, 0.0) | OTHER_FLOATS


@pytest.mark.parametrize(
    ("version", "name"),
    [("4.45.0", "torch_dtype"), ("4.55.4", "torch_dtype"), ("4.56.0", "dtype"), ("5.0.0rc1", "dtype")],
)
def test_the_dtype_argument_is_named_as_that_version_of_transformers_takes_it(version, name):
    assert model_loading.dtype_argument_name(version) == name
    assert arguments_of_from_pretrained(version).keys() & {"dtype", "torch_dtype"} == {name}
