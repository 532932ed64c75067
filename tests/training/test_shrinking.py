"""What a shrunk model keeps of the original, with the default stack's transformers."""

import json
import math
import os
import subprocess

import pytest

from tests.support.model_configs import LLAMA_70B
from tests.support.real_runs import ROOT
from tests.support.worker_bench import Bench

pytestmark = pytest.mark.training
TASKS = {
    "gemma2": "causal_lm",
    "gpt2": "causal_lm",
    "qwen2_moe": "causal_lm",
    "deepseek_v3": "causal_lm",
    "jamba": "causal_lm",
    "qwen3_next": "causal_lm",
    "modernbert": "masked_lm",
    "t5": "seq2seq",
    "llava": "image_text",
    "whisper": "speech_to_text",
}
ODD = LLAMA_70B | {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 50257}
ASKED = {name: ({"model_type": name}, 4) for name in TASKS} | {
    "70b": (LLAMA_70B, 8),
    "odd": (ODD, 24),
    "classifier": (LLAMA_70B | {"architectures": ["LlamaForSequenceClassification"]}, 4),
    "hub kernel": (LLAMA_70B | {"_attn_implementation_internal": "someone/kernel"}, 4),
}


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shrunk")
    (folder / "asked.json").write_text(json.dumps(ASKED))
    python = Bench(folder / "run", "matrix.zero_stage=0").python
    command = [python, "-m", "tests.in_stack.shrink", folder / "asked.json"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads((folder / "shrunk.json").read_text())


@pytest.mark.parametrize("name", ASKED)
def test_it_is_small_and_has_every_kind_of_layer_and_tensor(shrunk, name):
    original, small = shrunk[name]["original"], shrunk[name]["small"]
    assert small["parameters"] < 5e6 < original["parameters"]
    assert small["classes"] == original["classes"]
    assert small["tensors"] == original["tensors"]
    assert small["is_tied"] == original["is_tied"]


def test_the_task_is_that_of_the_architecture_or_else_the_one_that_trains_most_of_the_model(shrunk):
    assert {name: shrunk[name]["task"] for name in TASKS} == TASKS
    assert shrunk["classifier"]["task"] == "sequence_classification"


def test_ties_groups_experts_and_windows_still_have_an_effect(shrunk):
    llama, gemma, moe = (shrunk[name]["small"]["config"] for name in ("70b", "gemma2", "deepseek_v3"))
    assert shrunk["gpt2"]["small"]["is_tied"]
    assert 1 < llama["num_key_value_heads"] < llama["num_attention_heads"]
    assert llama["rope_parameters"]["rope_type"] == "llama3"
    assert set(gemma["layer_types"]) == {"sliding_attention", "full_attention"}
    assert gemma["sliding_window"] < 32
    assert 1 < moe["num_experts_per_tok"] < moe["n_routed_experts"]
    assert moe["n_shared_experts"] == 1


@pytest.mark.parametrize("name", ["70b", "odd"])
@pytest.mark.parametrize(
    "key", ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size"]
)
def test_each_size_divides_among_the_ranks_as_the_originals_does(shrunk, name, key):
    keys, ranks = ASKED[name]
    assert math.gcd(shrunk[name]["small"]["config"][key], ranks) == math.gcd(keys[key], ranks)


def test_a_config_cannot_name_a_kernel_to_fetch(shrunk):
    assert "someone/kernel" not in json.dumps(shrunk["hub kernel"])
