"""The values of `matrix.task`."""

from __future__ import annotations

# Each task, with transformers' classes for it. A model whose config names no architecture gets the first that it has.
TASKS = {
    "image_text": ("AutoModelForImageTextToText", "AutoModelForVision2Seq"),
    "speech_to_text": ("AutoModelForSpeechSeq2Seq", "AutoModelForCTC"),
    "seq2seq": ("AutoModelForSeq2SeqLM",),
    "masked_lm": ("AutoModelForMaskedLM",),
    "causal_lm": ("AutoModelForCausalLM",),
    "sequence_classification": ("AutoModelForSequenceClassification",),
    "token_classification": ("AutoModelForTokenClassification",),
}
TAKE_MEDIA = ("image_text", "speech_to_text")
