"""An ordinary Trainer script, which knows nothing of the runner."""

import argparse
import sys

import deepspeed  # noqa: F401
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--deepspeed")
parser.add_argument("--output_dir")
parser.add_argument("--max_steps", type=int, default=8)
parser.add_argument("--gradient_accumulation_steps", type=int, default=1)
parser.add_argument("--learning_rate", type=float, default=1e-3)
parser.add_argument("--bf16", action="store_true")
options = parser.parse_args()

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # on a CPU, it would take a minute to compile
set_seed(0)
arguments = TrainingArguments(
    **vars(options), per_device_train_batch_size=2, use_cpu=True, logging_steps=1, save_strategy="no", report_to=[]
)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
rows = torch.randint(0, 4, (4096, 16)).cumsum(1) % 64
trainer = Trainer(model=model, args=arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train()
trainer.save_state()
