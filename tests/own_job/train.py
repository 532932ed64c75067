"""An ordinary Trainer script, which knows nothing of the runner."""

import argparse
import sys

import deepspeed  # noqa: F401
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--deepspeed")
parser.add_argument("--output_dir")
parser.add_argument("--max_steps", type=int, default=8)
parser.add_argument("--save_steps", type=int, default=500)
parser.add_argument("--gradient_accumulation_steps", type=int, default=1)
parser.add_argument("--learning_rate", type=float, default=1e-3)
parser.add_argument("--adam_beta2", type=float, default=0.95)
parser.add_argument("--weight_decay", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--bf16", type=lambda text: text == "true", default=False)
options = vars(parser.parse_args())
pretrained = options.pop("model")

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # on a CPU, it would take a minute to compile
set_seed(options["seed"])
options["use_cpu"] = not torch.cuda.is_available()
arguments = TrainingArguments(**options, per_device_train_batch_size=2, logging_steps=1, report_to=[])
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
if pretrained:
    model = AutoModelForCausalLM.from_pretrained(pretrained)
else:
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
draws = torch.Generator().manual_seed(options["seed"])
rows = torch.randint(0, 4, (4096, 16), generator=draws).cumsum(1) % 64
trainer = Trainer(model=model, args=arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_state()
