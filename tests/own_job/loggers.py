"""Trains three small jobs, and has real tools log them. Each job's true curves go into a file beside its logs."""

import json
import os
import sys
from pathlib import Path

import deepspeed
import lightning
import mlflow
import torch
import transformers
from lightning.pytorch import callbacks, loggers, utilities

STEPS = 12
OUT = Path(sys.argv[1])
torch.manual_seed(0)
INPUTS = torch.randn(4 * STEPS, 8)
TARGETS = INPUTS.sum(dim=1, keepdim=True)


def write_truth(job, losses):
    lines = [json.dumps({"step": step, "loss": loss}) for step, loss in enumerate(losses, start=1)]
    (OUT / f"{job}.jsonl").write_text("\n".join(lines))


def with_deepspeed_and_mlflow():
    monitor = {"enabled": True, "job_name": "job"}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "csv_monitor": monitor | {"output_path": str(OUT / "deepspeed-csv")},
        "tensorboard": monitor | {"output_path": str(OUT / "deepspeed-events")},
    }
    model = torch.nn.Linear(8, 1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.05), config=config)
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    mlflow.set_tracking_uri((OUT / "mlruns").as_uri())
    losses = []
    with mlflow.start_run():
        for step in range(1, STEPS + 1):
            losses.append(0.0)
            for rows in torch.arange(4 * step - 4, 4 * step).split(2):
                loss = torch.nn.functional.mse_loss(engine(INPUTS[rows]), TARGETS[rows])
                engine.backward(loss)
                engine.step()
                losses[-1] += loss.item() / 2
            mlflow.log_metrics({"train/loss": losses[-1], "lr": 0.05, "accuracy": 0.5}, step=step)
    write_truth("deepspeed", losses)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)
        self.losses = []

    def training_step(self, batch, _):
        loss = torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1]), on_step=True, on_epoch=True)

    def on_before_optimizer_step(self, _):
        self.log_dict(utilities.grad_norm(self, norm_type=2))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)


def with_lightning():
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(INPUTS, TARGETS), batch_size=8)
    trainer = lightning.Trainer(
        max_epochs=2,
        logger=[loggers.CSVLogger(OUT / "lightning-csv"), loggers.TensorBoardLogger(OUT / "lightning-events")],
        callbacks=[callbacks.LearningRateMonitor("step", log_momentum=True)],
        log_every_n_steps=3,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module := Regression(), batches, batches)
    write_truth("lightning", module.losses)


def with_trainer():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(8, (4 * STEPS, 8))]
    os.environ["TENSORBOARD_LOGGING_DIR"] = str(OUT / "trainer-events")
    arguments = transformers.TrainingArguments(
        str(OUT / "trainer-state"),
        max_steps=STEPS,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=6,
        include_num_input_tokens_seen=True,
        report_to=["tensorboard"],
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset={"a": rows[:4], "b": rows[4:8]})
    with (OUT / "trainer.log").open("w") as printed:
        sys.stdout, real = printed, sys.stdout
        trainer.train()
        sys.stdout = real
    trainer.save_state()
    write_truth("trainer", [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


OUT.mkdir(exist_ok=True)
with_deepspeed_and_mlflow()
with_lightning()
with_trainer()
torch.distributed.destroy_process_group()
