"""Writes a tiny model, its tokenizer and some data into a folder, for the tools that read all three from files."""

import json
import random
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

folder = Path(sys.argv[1])
tokens = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = decoders.ByteLevel()
PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>").save_pretrained(folder)

set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LlamaForCausalLM(LlamaConfig(vocab_size=len(tokens), pad_token_id=0, eos_token_id=1, **sizes)).save_pretrained(folder)

sums = [(random.randrange(1000), random.randrange(1000)) for _ in range(800)]
rows = [{"instruction": f"{a} + {b} =", "input": "", "output": str(a + b)} for a, b in sums]
(folder / "sums.json").write_text(json.dumps(rows))
(folder / "dataset_info.json").write_text(json.dumps({"sums": {"file_name": "sums.json"}}))
