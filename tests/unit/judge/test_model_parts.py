"""Which parts of a model count as untested."""

from types import SimpleNamespace

import numpy as np
import pytest

from runner.judge import model_parts
from runner.store.attempt import Attempt, Evidence, Trace


def untested_parts(norms, loop="plain", adapter="none"):
    cell = SimpleNamespace(id="cell", model="tiny:llava", task="causal_lm", axes={"loop": loop, "adapter": adapter})
    gradients = Trace((1,), tuple(norms), np.array([[[norm] for norm in norms.values()]]))
    attempt = Attempt("candidate", cell.id, 1, "ok", traces={"gradients": gradients})
    return list(model_parts.untested([cell], Evidence({("candidate", cell.id): [attempt]}), "candidate"))


@pytest.mark.parametrize("axes", [{}, {"loop": "two_forwards"}, {"adapter": "lora"}, {"adapter": "ia3"}])
def test_a_part_without_gradients_is_untested_with_any_loop_and_any_adapter_of_layers(axes):
    norms = {"language_model.layers.0.weight": 1.0, "vision_tower.layers.0.weight": 0.0}
    assert untested_parts(norms, **axes) == ["vision_tower"]


def test_the_layers_that_prompt_tuning_freezes_are_not_untested():
    norms = {"base_model.model.layers.0.weight": 0.0, "prompt_encoder.default.embedding.weight": 1.0}
    assert untested_parts(norms, adapter="prompt_tuning") == []
