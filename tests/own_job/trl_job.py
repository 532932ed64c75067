"""An ordinary TRL script with LoRA, which knows nothing of the runner. Its first argument is sft, dpo or grpo."""

import argparse
import random
import sys

import deepspeed  # noqa: F401
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("method", choices=["sft", "dpo", "grpo"])
parser.add_argument("--output_dir", required=True)
parser.add_argument("--deepspeed")
parser.add_argument("--gradient_accumulation_steps", type=int, default=2)
parser.add_argument("--max_steps", type=int, default=-1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--bf16", type=lambda text: text == "true", default=False)
options = vars(parser.parse_args())
method = options.pop("method")

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # on a CPU, it would take a minute to compile


def new_model():
    set_seed(options["seed"])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=384, pad_token_id=0, eos_token_id=1, **sizes))


def count_digits(completions, **_):
    return [float(sum(map(str.isdigit, text)) + len(set(text)) / 10) for text in completions]


draw = random.Random(options["seed"])
sums = [(draw.randrange(1000), draw.randrange(1000)) for _ in range(2000)]
settings = options | {"per_device_train_batch_size": 2, "learning_rate": 1e-3, "use_cpu": True, "report_to": []}
lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
common = {"model": new_model(), "processing_class": ByT5Tokenizer()}

if method == "sft":
    rows = Dataset.from_list([{"text": f"{a} + {b} = {a + b}"} for a, b in sums])
    trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings), train_dataset=rows, peft_config=lora, **common)
elif method == "dpo":
    rows = Dataset.from_list([{"prompt": f"{a} + {b} =", "chosen": f" {a + b}", "rejected": " no"} for a, b in sums])
    reference = new_model()
    trainer = trl.DPOTrainer(args=trl.DPOConfig(**settings), train_dataset=rows, ref_model=reference, **common)
else:
    rows = Dataset.from_list([{"prompt": f"{a} + {b} ="} for a, b in sums])
    config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=6)
    trainer = trl.GRPOTrainer(args=config, train_dataset=rows, peft_config=lora, reward_funcs=count_digits, **common)

trainer.train()
trainer.save_model()
