"""Each tool's format. The samples follow its source; tests/training/test_real_loggers.py runs those that install."""

import json
import math

import pytest
from tensorboardX import SummaryWriter

from runner.logs import LogError, discovery
from tests.support.logs import read

LOSSES = {1: 2.5, 2: 2.25}
GIB = 2**30


def saved(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


def megatron_line(step, loss, skipped=0, nans=0):
    shown = "" if loss is None else f" lm loss: {loss:.6E} |"
    return (
        f" [2030-05-06 07:08:09.123456] iteration {step:8d}/     100 | consumed samples: {8 * step:12d} |"
        " elapsed time per iteration (ms): 250.0 | throughput per GPU (TFLOP/s/GPU): 412.5 |"
        f" learning rate: 3.000000E-04 | global batch size:     8 |{shown} mtp_1 loss: 9.000000E+00 | loss scale: 1.0 |"
        f" grad norm: 1.250 | number of skipped iterations: {skipped:3d} | number of nan iterations: {nans:3d} |"
    )


def test_megatrons_console(tmp_path):
    memory = "[Rank {}] (after 1 iterations) memory (MB) | allocated: 9.00 | max allocated: {} | reserved: 9.00"
    validation = " validation{} loss at iteration 2{} | lm loss value: {:.6E} | lm loss PPL: 9.000000E+00 | "
    lines = [
        "  loss_scale ...................... None",
        megatron_line(1, 2.5),
        memory.format(0, "2048.00"),
        memory.format(1, "1024.00"),
        megatron_line(2, 2.25),
        validation.format("", "", 3.0),
        validation.format("-code", "", 3.5),
        validation.format("", " on test set", 4.0),
    ]
    path = saved(tmp_path, "slurm-1.out", "\n".join(lines))
    assert read(path) == {
        "loss": LOSSES,
        "grad_norm": {1: 1.25, 2: 1.25},
        "lr": {1: 3e-4, 2: 3e-4},
        "logged_step_time": {1: 0.25, 2: 0.25},
        "logged_throughput": {1: 412.5, 2: 412.5},
        "logged_peak_memory": {1: 2 * GIB},
        "eval_loss": {2: 3.0},
        "eval_loss.code": {2: 3.5},
        "eval_loss.test": {2: 4.0},
    }
    assert "mtp_1 loss" in discovery.read(str(path)).unjudged


def test_megatron_hides_a_nan_loss_and_a_skipped_step_has_none(tmp_path):
    lines = [megatron_line(1, 2.5), megatron_line(2, 0, skipped=1), megatron_line(3, None), megatron_line(4, 0, 1, 1)]
    losses = read(saved(tmp_path, "train.log", "\n".join([*lines, megatron_line(5, 2.0)[:150]])))["loss"]
    assert list(losses) == [1, 3, 4]
    assert math.isnan(losses[3])
    assert math.isnan(losses[4])


@pytest.mark.parametrize(
    ("start", "values", "expected"),
    [
        (1, {"1": "nan", "5": 2.5, "10": math.inf}, {5: 2.5, 10: math.inf}),
        (0, [2.5, 2.25], {1: 2.5, 6: 2.25}),
    ],
)
def test_megatrons_golden_values(tmp_path, start, values, expected):
    series = {"start_step": start, "end_step": 10, "step_interval": 5, "values": values}
    document = {"lm loss": series, "iteration-time": series, "num-zeros": series, "iteration_timing_avg": 0.1}
    assert read(saved(tmp_path, "a.json", json.dumps(document))) == {"loss": expected, "logged_step_time": expected}


def test_torchtitans_console_with_a_pipeline_stage_that_has_no_loss(tmp_path):
    start = "[rank{}]:[titan] 2030-05-06 07:08:09,123 - root - INFO - "
    step = (
        "\x1b[31mstep: {:2}  \x1b[32mloss: {:8.5f}  grad_norm:  1.2500  memory:  2.00GiB(2.50%)  tps: 12,345  mfu: N/A"
    )
    lines = [start.format(0) + "Training starts at step 1"]
    for number, loss in LOSSES.items():
        lines += [start.format(0) + step.format(number, -1), start.format(1) + step.format(number, loss)]
    lines.append(start.format(1) + "validate step:  2  loss:  3.0000  memory:  9.00GiB(9.00%)  tps: 99")
    assert read(saved(tmp_path, "titan.log", "\n".join(lines))) == {
        "loss": LOSSES,
        "grad_norm": {1: 1.25, 2: 1.25},
        "logged_memory": {1: 2 * GIB, 2: 2 * GIB},
        "logged_tokens_per_device": {1: 12345, 2: 12345},
        "eval_loss": {2: 3.0},
    }


def test_torchtitans_tensorboard(tmp_path):
    constants = {
        "loss_metrics/global_max_loss": 9,
        "throughput(tps)": 100,
        "time_metrics/end_to_end(s)": 0.5,
        "memory/max_active(GiB)": 2,
        "memory/max_active(%)": 9,
        "lr/AdamW": 0.125,
        "validation_metrics/loss": 3,
        "validation_metrics/throughput(tps)": 9,
    }
    with SummaryWriter(str(tmp_path)) as writer:
        for step, loss in LOSSES.items():
            for tag, value in (constants | {"loss_metrics/global_avg_loss": loss}).items():
                writer.add_scalar(tag, value, step)
    at_step_two = {name: points[2] for name, points in read(tmp_path).items()}
    assert at_step_two == {
        "loss": 2.25,
        "logged_tokens_per_device": 100,
        "logged_step_time": 0.5,
        "logged_peak_memory": 2 * GIB,
        "lr": 0.125,
        "eval_loss": 3,
    }


@pytest.mark.parametrize("samples", [(0, 16), (16, 32)], ids=["the engine", "the pipeline engine"])
def test_deepspeeds_monitor_counts_samples(tmp_path, samples):
    saved(tmp_path, "job/Train_Samples_lr.csv", "step,lr\n16,0.1\n32,0.2\n")
    path = saved(tmp_path, "job/Train_Samples_train_loss.csv", "step,train_loss\n{},2.5\n{},2.25\n".format(*samples))
    assert read(path) == {"loss": LOSSES, "lr": {1: 0.1, 2: 0.2}}
    assert read(tmp_path) == read(path)


def test_mlflows_files(tmp_path):
    path = saved(tmp_path, "0/abc/metrics/train/loss", "1900000000000 2.5 1\n1900000000900 2.25 2 wiki 3f2a\n19000")
    saved(tmp_path, "0/abc/metrics/eval_loss", "1900000000950 3.0 2\n")
    for name in (tmp_path, tmp_path / "0/abc/metrics", path):
        assert read(name) == {"loss": LOSSES, "eval_loss": {2: 3.0}}
    saved(tmp_path, "0/def/metrics/train/loss", "1900000000000 9.5 1\n")
    with pytest.raises(LogError, match="different runs"):
        read(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "step 1 loss 2.5\nstep 2 loss 2.25",
        "Step 1 | loss:2.5 lr:1e-05 \nStep 2 | loss:2.25 lr:1e-05 \nStep 2 | val_loss:9.0 ",
        "STEP 1 LOSS 2.5\nstep\N{NO-BREAK SPACE}2 loss 2.25",
        "step=1,loss=2.5\nstep=2,loss=2.25",
        "INFO:root:Step 1/100 - Loss: 2.5 - aux loss: 9\nINFO:root:Step 2/100 - Loss: 2.25 - aux loss: 9",
        "Epoch [1/3], Step [1/600], Loss: 2.5\nEpoch [1/3], Step [2/600], Loss: 2.25\nEpoch 1 loss: 9.0",
        "2030-05-06 07:08:09 finished step 1 loss tensor(2.5)\n2030-05-06 07:08:19 finished step 2 loss tensor(2.25)",
        "Training epoch 0, iteration 1/9 | reduced_train_loss: 2.5\n"
        "Training epoch 0, iteration 2/9 | reduced_train_loss: 2.25",
        "steps: 1 loss: 2.5 iter time (s): 0.5 samples/sec: 8\nsteps: 2 loss: 2.25 iter time (s): 0.5 samples/sec: 8",
        "max_steps: 100\nloss_scale 65536\ninitial loss: 9\niter 1: loss 2.5, time 8ms\niter 2: loss 2.25, time 8ms",
        "{'lr': 1}\nstep 1 loss 2.5\n 50%|#####     | 1/2 [00:01<00:01, step=1, loss=9]\nstep 2 loss 2.25",
        "step 1 loss 2.5\nstep 2 loss 2.25\nEval at step 2: loss 9\nSaved step 2 in 3 s",
        "epoch 1 loss 2.5\nepoch 2 loss 2.25",
    ],
)
@pytest.mark.parametrize("name", ["train.log", "log_1900000000.txt"])
def test_plain_lines(tmp_path, name, text):
    assert read(saved(tmp_path, name, text))["loss"] == LOSSES
    assert read(tmp_path)["loss"] == LOSSES


@pytest.mark.parametrize(
    ("printed", "measure", "value"),
    [
        ("| 9,120 tok/s", "logged_tokens_per_second", 9120),
        ("tok/s 9120", "logged_tokens_per_second", 9120),
        ("tokens_per_second_per_gpu:tensor(9120., device='cuda:0')", "logged_tokens_per_device", 9120),
        ("samples/sec: 8", "logged_samples_per_second", 8),
        ("dt: 250.0ms", "logged_step_time", 0.25),
        ("| train_step_timing in s: 0.25", "logged_step_time", 0.25),
        ("peak_memory_active:2.0", "logged_peak_memory", 2),
        ("max mem 2 GB", "logged_peak_memory", 2 * GIB),
        ("lr=[0.125]", "lr", 0.125),
        ("grad_norm inf", "grad_norm", math.inf),
        ("| norm: 1.25", "grad_norm", 1.25),
        ("grad_norm tensor(1.25, device='cuda:0', grad_fn=<NormBackward0>)", "grad_norm", 1.25),
        ("| val: loss 3.5", "eval_loss", 3.5),
        ("\nValidation loss: 3.5", "eval_loss", 3.5),
        ("\nValidation loss at step 1: 3.5", "eval_loss", 3.5),
        ("\nEval: loss=3.5 acc=0.8", "eval_loss", 3.5),
        ("\n[val] loss 3.5", "eval_loss", 3.5),
        ("\nTest set: Average loss: 3.5", "eval_loss.test", 3.5),
    ],
)
def test_what_else_a_plain_line_holds(tmp_path, printed, measure, value):
    assert read(saved(tmp_path, "a.log", f"step 1 loss 2.5 {printed}")) == {"loss": {1: 2.5}, measure: {1: value}}


ENTRIES = [{"step": 1, "loss": 2.5}, {"step": 2, "loss": 2.25}]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document",
    [
        ENTRIES,
        {"config": {"betas": [0.9, 0.95], "lr": [1, 2, 3]}, "steps": ENTRIES},
        {"run": {"history": ENTRIES}},
        {"train": ENTRIES, "eval": [{"step": 2, "loss": 9}]},
        {"step": [1, 2], "loss": [2.5, 2.25], "name": "mine"},
        {"train": {"step": [1, 2], "loss": [2.5, 2.25]}, "val": {"step": [2], "loss": [9]}},
        {"metrics": {"loss": [2.5, 2.25], "val_loss": [9]}},
        {"step": {"0": 1, "1": 2}, "loss": {"0": 2.5, "1": 2.25}},
        {"columns": ["step", "loss"], "data": [[1, 2.5], [2, 2.25]]},
        {"1": {"loss": 2.5}, "2": {"loss": 2.25}},
        {"loss": {"1": 2.5, "2": 2.25}},
        {"loss": [[1, 2.5], [2, 2.25]]},
        {"loss": [{"step": 1, "value": 2.5}, {"step": 2, "value": 2.25}]},
        {"metrics": [{"key": "loss", "step": 1, "value": 2.5}, {"key": "loss", "step": 2, "value": 2.25}]},
        [{"step": 1, "train": {"loss": 2.5}}, {"step": 2, "train": {"loss": 2.25}, "eval": {"loss": 9}}],
    ],
)
def test_json_with_a_list_of_steps_or_with_columns(tmp_path, document, indent):
    curves = read(saved(tmp_path, "a.json", json.dumps(document, indent=indent)))
    assert curves.pop("loss") == LOSSES
    assert curves in ({}, {"eval_loss": {2: 9}})
    assert ("eval_loss" in curves) == ("val" in json.dumps(document).replace("value", ""))


@pytest.mark.parametrize(
    ("text", "others"),
    [
        (
            ",_step,train/loss,train/global_step,train/lr,train_loss,train_runtime\n0,0,2.5,1,,,\n1,1,,,0.5,,\n2,2,2.25,2,,,\n3,3,,2,,9,60",
            {"lr": {1: 0.5}, "logged_run_time": {2: 60}},
        ),
        (
            "step,train_loss_step,train_loss_epoch,grad_2.0_norm_total,grad_2.0_norm/fc.bias,lr-SGD,lr-SGD-momentum\n1,2.5,,1,9,0.5,9\n2,2.25,,,,,\n2,,9,,,,",
            {"grad_norm": {1: 1}, "lr": {1: 0.5}},
        ),
        (
            "global_step,reduced_train_loss,step,train_step_timing in s,val_loss/dataloader_idx_1\n"
            "1,2.5,1,0.5,\n2,2.25,2,,3",
            {"logged_step_time": {1: 0.5}, "eval_loss.dataloader_idx_1": {2: 3}},
        ),
    ],
    ids=["W&B", "Lightning", "NeMo"],
)
def test_the_tables_of_trackers(tmp_path, text, others):
    assert read(saved(tmp_path, "metrics.csv", text)) == {"loss": LOSSES, **others}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.log", "step 1 reward 0.5 kl 0.1\nstep 2 reward 0.25 kl 0.1"),
        ("a.csv", "step,reward,kl\n1,0.5,0.1\n2,0.25,0.1"),
        ("a.jsonl", '{"step": 1, "reward": 0.5, "kl": 0.1}\n{"step": 2, "reward": 0.25, "kl": 0.1}'),
        ("a.json", '{"step": [1, 2], "reward": [0.5, 0.25], "kl": [0.1, 0.1]}'),
    ],
)
def test_a_file_without_a_loss_lists_its_series_and_one_can_be_picked(tmp_path, name, text):
    path = saved(tmp_path, name, text)
    with pytest.raises(LogError, match=r"Its series are: step, reward, kl\. Pick one with series\.loss=NAME"):
        read(path)
    assert read(path, series={"loss": "reward"}) == {"loss": {1: 0.5, 2: 0.25}}


def test_a_file_that_a_script_writes_is_preferred_to_the_plain_lines_that_it_prints(tmp_path):
    saved(tmp_path, "metrics.csv", "step,loss,grad_norm\n2,2.5,1\n4,2.25,1\n6,2,1")
    saved(tmp_path, "train.log", "".join(f"step {step} loss 9\n" for step in range(1, 7)))
    assert read(tmp_path)["loss"] == {2: 2.5, 4: 2.25, 6: 2}


def test_a_printed_summary_does_not_replace_the_plain_lines(tmp_path):
    path = saved(tmp_path, "a.log", "step 1 loss 2.5\nstep 2 loss 2.25\nDone: {'step': 2, 'loss': 9}")
    assert read(path)["loss"] == LOSSES


def test_a_nan_on_a_line_of_its_own_counts(tmp_path):
    curves = read(saved(tmp_path, "a.log", "step 1 loss 2.5\ngrad_norm nan\nstep 2 time 3\nloss: nan"))
    assert math.isnan(curves["grad_norm"][1])
    assert math.isnan(curves["loss"][2])


def test_every_evaluation_set_and_parameter_group_is_a_curve(tmp_path):
    line = "step 1 loss 2.5 lr [0.5, 0.25] | wiki: val_loss 3 | code: val_loss 4"
    assert read(saved(tmp_path, "a.log", line)) == {
        "loss": {1: 2.5},
        "lr": {1: 0.5},
        "lr.2": {1: 0.25},
        "eval_loss": {1: 3},
        "eval_loss.2": {1: 4},
    }
    entries = [{"step": 1, "loss": 2.5, "lr": [0.5, 0.25]}]
    entries += [{"step": 1, "split": "val", "dataset": name, "loss": loss} for name, loss in (("wiki", 3), ("code", 4))]
    assert read(saved(tmp_path, "a.json", json.dumps(entries))) == {
        "loss": {1: 2.5},
        "lr": {1: 0.5},
        "lr.2": {1: 0.25},
        "eval_loss.wiki": {1: 3},
        "eval_loss.code": {1: 4},
    }


def test_a_printed_summary_does_not_stand_in_for_plain_lines_that_cannot_be_read(tmp_path):
    path = saved(tmp_path, "a.log", "step 1.5 loss 2.5\nstep 2 loss 2.25\nDone: {'step': 2, 'loss': 9}")
    with pytest.raises(LogError, match="not a whole number"):
        read(path)
