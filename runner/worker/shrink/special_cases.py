"""Relations between the sizes of one family of models, which the general rules do not know."""

from __future__ import annotations

from collections.abc import Callable

from .settings import Settings, first_count, sections
from .widths import HIDDEN_KEYS

Rule = Callable[[Settings], None]
_RULES: dict[str, list[Rule]] = {}


def apply(settings: Settings) -> None:
    """Edits settings that the general rules have shrunk, sub-models first."""
    _fit_towers(settings)
    for section in reversed(list(sections(settings))):
        for rule in _RULES.get(section.get("model_type", ""), []):
            rule(section)


def _fit_towers(config: Settings) -> None:
    """A tower's output must be as wide as the text model, which it is not in the default configs of many types."""
    for tower in ("vision_config", "audio_config"):
        for key in ("out_hidden_size", "output_dim"):
            if _text_width(config) and key in (config.get(tower) or {}):
                config[tower][key] = _text_width(config)


def _text_width(config: Settings) -> int:
    return first_count(config.get("text_config") or {}, *HIDDEN_KEYS)


def _rule(*model_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for model_type in model_types:
            _RULES.setdefault(model_type, []).append(rule)
        return rule

    return register


@_rule("gpt_neo")
def _alternating_attention(config: Settings) -> None:
    config["attention_types"] = [[config["attention_layers"], 1]]
    config["window_size"] = min(config["window_size"], 16)


@_rule("reformer")
def _axial_positions(config: Settings) -> None:
    """In training, a row must have just as many tokens as there are positions."""
    config["axial_pos_embds"] = False
    config["num_hidden_layers"] = len(config["attn_layers"])


@_rule("layoutlmv3")
def _box_embeddings(config: Settings) -> None:
    """Four coordinates and two sides add up to the hidden size."""
    config["coordinate_size"] = config["hidden_size"] // 8
    config["shape_size"] = config["hidden_size"] // 4


@_rule("lilt")
def _six_box_embeddings(config: Settings) -> None:
    config["hidden_size"] *= 3


@_rule("zamba")
def _shared_attention(config: Settings) -> None:
    """Its attention block must be used twice, or there is nothing to tie."""
    config["layers_block_type"] = [*config["layers_block_type"], "hybrid"]
    config["num_hidden_layers"] += 1


@_rule("dory")
def _recurrent_middle(config: Settings) -> None:
    """Its config counts a layer's attention and its MLP as a layer each."""
    kinds = [kind for kind in config["layer_types"] if kind != "mlp"]
    kinds = [kinds[0], *dict.fromkeys(kinds), kinds[-1]]
    config.update(layer_types=kinds, num_hidden_layers=len(kinds), n_input_layers=1, n_output_layers=1)
    config["n_recurrent_layers"] = len(kinds) - 2


@_rule("inkling2_loop_text")
def _looped_layers(config: Settings) -> None:
    config.update(loop_layer_index_start=1, loop_layer_index_end=2, n_layers_per_attn_res_block=1)


@_rule("kolibri1_1")
def _index_heads(config: Settings) -> None:
    config["index_num_heads"] = config["num_attention_heads"] // config["num_key_value_heads"]


@_rule("prophetnet")
def _one_prediction(config: Settings) -> None:
    """The reference has no loss for its predictions of later tokens."""
    config["disable_ngram_loss"] = True


@_rule("qwen2_vl")
def _merger_output(config: Settings) -> None:
    config["vision_config"]["hidden_size"] = _text_width(config) or config["hidden_size"]


@_rule("ovis2")
def _visual_embeddings(config: Settings) -> None:
    config["hidden_size"] = _text_width(config)


@_rule("janus")
def _aligner_output(config: Settings) -> None:
    config["vision_config"]["projection_dim"] = _text_width(config)


@_rule("llama4_vision_model")
def _pixel_shuffle(config: Settings) -> None:
    config["intermediate_size"] = round(config["hidden_size"] / config["pixel_shuffle_ratio"] ** 2)
    config["vision_output_dim"] = config["projector_output_dim"]


@_rule("mllama_vision_model")
def _concatenated_layers(config: Settings) -> None:
    config["vision_output_dim"] = config["hidden_size"] * (1 + len(config["intermediate_layers_indices"]))


@_rule("muse_glimmer", "muse_spark")
def _merged_patches(config: Settings) -> None:
    vision = config["vision_config"]
    config["out_hidden_size"] = vision["hidden_size"] * vision["merge_size"] ** 2


@_rule("aria")
def _queries_of_an_image(config: Settings) -> None:
    vision = config["vision_config"]
    config["projector_patch_to_query_dict"] = {(vision["image_size"] // vision["patch_size"]) ** 2: 4}
    config["max_value_projector_patch_to_query_dict"] = 4


@_rule("granite_speech", "granite_speech_plus")
def _projector_input(config: Settings) -> None:
    encoder = config["encoder_config"]
    layers_taken = 1 + len(encoder.get("cat_hidden_layers") or [])
    config["projector_config"]["encoder_hidden_size"] = encoder["hidden_dim"] * layers_taken


@_rule("vibevoice_acoustic_tokenizer_encoder")
def _doubling_filters(config: Settings) -> None:
    """Each of its stages is twice as wide as the one before."""
    config["num_filters"] = 2
    config["vae_std"] = 0.0


@_rule("dots3_note")
def _adapters(config: Settings) -> None:
    audio = config["audio_config"]
    audio["adapter_input_size"] = audio["hidden_size"]
    audio["adapter_output_size"] = _text_width(config)


@_rule("cohere_asr_v2")
def _alignment_layers(config: Settings) -> None:
    config["alignment_head_config"].update(word_timestamp_layer=1, word_boundary_layer=1)


@_rule("minicpm_ocr", "minicpmv4_6", "minicpmv4_7")
def _merger_between_layers(config: Settings) -> None:
    config["insert_layer_id"] = config["vision_config"]["insert_layer_id"] = 0


@_rule("pp_formulanet")
def _convolution_after_the_neck(config: Settings) -> None:
    config["vision_config"]["post_conv_in_channels"] = config["vision_config"]["output_channels"]
