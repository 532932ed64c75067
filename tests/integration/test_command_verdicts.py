"""A command that goes wrong does not qualify. These are whole runs, of scripts that train nothing."""

import json
import sys

import pytest

from runner.config.settings import CommandSettings
from runner.plan import command_files, request
from tests.support.package_index import wheel
from tests.support.real_runs import blocking, qualify

SCRIPT = """
import json, os, sys
import torch
new, rank = torch.VERSION == "2.1", int(os.environ.get("RANK", 0))
def log(steps=12, factor=1, **file):
    for step in range(1, steps + 1):
        print(json.dumps({"step": step, "loss": factor * 2.000001 / step**0.3}), flush=True, **file)
def log_by_step(factor, **others):
    for step in range(1, 13):
        print(json.dumps({"step": step, "loss": factor(step) * 2.000001 / step**0.3, **others}), flush=True)
def abort():
    print("terminate called without an active exception", file=sys.stderr, flush=True)
    os.abort()
def count_runs():
    open("runs", "a").write(".")
    return len(open("runs").read())
"""
# The worker serves a store to the ranks of a command. These never use it.
NO_STORE = """
import sys, types
sys.modules["torch.distributed"] = types.SimpleNamespace(TCPStore=lambda *_, **__: None, is_initialized=bool)
"""
RAISES = "log()\nif new: raise RuntimeError('saving failed')"


@pytest.fixture
def job(light, tmp_path):
    """Qualifies torch 2.0 -> 2.1 with a script of these lines, on one rank unless it is told otherwise."""
    for version in ("2.0", "2.1"):
        wheel(tmp_path / "wheels", "torch", version, code=NO_STORE)
    (folder := tmp_path / "job").mkdir()

    def run(lines, *more, command="python train.py", verb=()):
        if lines:
            (folder / "train.py").write_text(SCRIPT + lines)
        usual = ("--config-dir", tmp_path / "conf", "candidate.torch=2.1", "command.repeats=0", "procs_per_node=1")
        return qualify(tmp_path / "run", *verb, *usual, f"command={command}", "confirm=false", *more, cwd=folder)

    run.folder = folder
    return run


@pytest.mark.parametrize(
    "command",
    [
        "python train.py 2>&1 | tee {{output_dir}}/train.log",
        "yes | PYTHONPATH=. python -I train.py",
        "yes | head -1; first=$(yes | head -1); python train.py",
    ],
)
def test_a_healthy_job_qualifies_behind_a_pipe_and_with_its_own_path(job, command):
    finished = job("log()", command=command)
    assert finished.status == 0, finished.stdout
    assert "on its logs only" in finished.stdout


def test_a_step_that_sigpipe_keeps_from_running_leaves_the_run_undecided(job):
    finished = job("log()", command="yes | python train.py && python train.py")
    assert finished.status == 3
    assert "Write `;` in place of `&&`" in finished.stdout


def test_a_sitecustomize_of_the_users_still_runs(job):
    (job.folder / "mine").mkdir()
    (job.folder / "mine/sitecustomize.py").write_text("import os; os.environ['MINE'] = '1'")
    finished = job("os.environ['MINE']; log()", f"baseline.env.PYTHONPATH={job.folder / 'mine'}")
    assert finished.status == 0, finished.stdout


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{sys.executable} plain.py", f"never ran the stack's Python. It ran {sys.executable}"),
        (f"python -V && python -c pass && {sys.executable} plain.py", "never imports the stack's copy"),
        ("python shadowed/train.py", "never imports the stack's copy"),
    ],
    ids=["another Python", "the stack's Python for something else", "another copy of the package"],
)
def test_a_job_that_does_not_use_the_stack_is_undecided(job, command, cause):
    (job.folder / "plain.py").write_text(SCRIPT.replace("import torch", "class torch: VERSION = 0") + "log()")
    (job.folder / "shadowed").mkdir()
    (job.folder / "shadowed/torch.py").write_text("VERSION = 0")
    (job.folder / "shadowed/train.py").write_text(SCRIPT + "log()")
    finished = job(None, command=command)
    assert finished.status == 3
    assert cause in finished.stdout


@pytest.mark.parametrize(("lines", "status"), [("", 3), ("import helper", 0)])
def test_a_package_whose_version_a_training_job_only_looks_up_is_untested(job, tmp_path, lines, status):
    wheel(tmp_path / "wheels", "helper", "1.0")
    looks = "from importlib import metadata, util; metadata.version('helper'); util.find_spec('helper')"
    finished = job(f"log()\nif new:\n    {looks}\n    {lines}", "candidate.helper=1.0")
    assert finished.status == status, finished.stdout
    assert ("helper: The command never imports" in finished.stdout) == (status == 3)


@pytest.mark.parametrize(("imports", "status"), [("import helper", 0), ("", 3)])
def test_a_requirements_file_names_its_packages_but_not_their_dependencies(job, tmp_path, imports, status):
    for version in ("1.0", "2.0"):
        wheel(tmp_path / "wheels", "helper", version, "inner")
        wheel(tmp_path / "wheels", "inner", version)
        (job.folder / f"{version}.txt").write_text(f"helper=={version}\ninner=={version}")
    finished = job(f"log()\n{imports}", "baseline.requirements=1.0.txt", "candidate.requirements=2.0.txt")
    assert finished.status == status, finished.stdout
    assert "Changed, and used by no cell: inner." in finished.stdout


@pytest.mark.parametrize(
    ("lines", "command"),
    [
        ("log(); sys.exit(new)", "python train.py 2>&1 | tee {{output_dir}}/train.log"),
        ("log(); sys.exit(new)", "python train.py; echo done"),
        (RAISES, "python train.py || true"),
        (RAISES, "sh -c 'python train.py | cat'"),
        ("log()\nsys.exit(new)", "python train.py | cat; echo done"),
        ("log()\nsys.exit(new)", "python train.py >{{output_dir}}/log.jsonl | yes | head -1"),
    ],
)
def test_a_crash_that_the_shell_would_hide_blocks(job, lines, command):
    finished = job(lines, command=command)
    assert finished.status == 1
    assert blocking(finished.cell())[0]["signal"] == "crash"


@pytest.mark.parametrize(
    ("factor", "arguments", "command"),
    [
        ("float('nan')", ["procs_per_node=2"], "python train.py"),
        ("2", ["procs_per_node=2"], "python train.py"),
        ("float('nan')", ["command.per=node"], "RANK=1 python train.py && RANK=0 python train.py"),
    ],
    ids=["NaN", "twice the loss", "NaN in a log that the ranks share"],
)
def test_a_wrong_loss_on_one_rank_blocks(job, factor, arguments, command):
    finished = job(f"log(factor={factor} if new and rank == 1 else 1)", *arguments, command=command)
    assert finished.status == 1
    assert blocking(finished.cell())[0]["signal"] == "loss"
    assert blocking(finished.cell())[0]["step"] == 1


@pytest.mark.parametrize(("aborts", "status"), [("new", 1), ("new and count_runs() == 1", 0)])
def test_an_abort_at_exit_blocks_only_if_the_candidate_alone_always_does(job, aborts, status):
    finished = job(f"log()\nif {aborts}: abort()", "tries=1")
    assert finished.status == status, finished.stdout
    assert finished.cell()["stacks"]["candidate"]["attempts"] == (4 if status else 2)


@pytest.mark.parametrize(
    ("lines", "command", "cause"),
    [
        ("log(12 if new else 2)", "python train.py", "held to only 2"),
        ("log(1)", "python train.py", "only its first loss"),
        ("log(5)", "python train.py {{steps}}", "ends at step 5 of 12"),
    ],
)
def test_a_log_that_stops_short_is_undecided(job, lines, command, cause):
    finished = job(lines, command=command)
    assert finished.status == 3
    assert cause in finished.cell()["reason"]


def test_an_unseeded_job_is_undecided_unless_a_band_is_set_by_hand(job):
    arguments = ("log(factor=1.08 if new else 1 + 0.02 * (count_runs() - 1))", "command.repeats=1")
    finished = job(*arguments)
    assert finished.status == 3
    assert "fix the job's seed" in finished.cell()["reason"]
    assert job(*arguments, "bands.loss=0.05").status == 1


@pytest.mark.parametrize(("slow", "status"), [("new", 1), ("new and count_runs() == 1", 0)])
def test_a_slowdown_blocks_only_if_it_repeats(job, slow, status):
    finished = job(f"log_by_step(lambda step: 1, tokens_per_second=100 if {slow} else 1000)", "confirm=true")
    assert finished.status == status, finished.stdout
    assert finished.cell()["stacks"]["candidate"]["attempts"] == 2
    assert [finding["signal"] for finding in blocking(finished.cell())] == ["step_time"] * status


@pytest.mark.parametrize(("repeats", "status"), [(1, 1), (0, 3)])
def test_another_start_blocks_where_the_baselines_repeats_show_that_the_job_is_seeded(job, repeats, status):
    finished = job("log_by_step(lambda step: 1 + 0.02 * new * (-1) ** step)", f"command.repeats={repeats}")
    assert finished.status == status, finished.stdout


@pytest.mark.parametrize(
    ("factor", "outcome"),
    [("1.1", "preexisting"), ("1.02 if new else 1.1", "preexisting"), ("1.1 + new", "regression")],
)
def test_a_cell_that_leaves_its_control_on_both_stacks_blocks_only_if_it_got_worse(job, factor, outcome):
    lines = f"log_by_step(lambda step: ({factor}) if sys.argv[1] == '2' else 1, tokens_per_second=int(sys.argv[1]))"
    finished = job(lines, "matrix.zero_stage=2,3", command="python train.py {{zero_stage}}")
    assert finished.cell(zero_stage=3)["outcome"] == "pass"
    assert finished.cell(zero_stage=2)["outcome"] == outcome


def test_a_command_can_pick_its_series(job):
    lines = "for step in range(1, 9): print('step', step, 'objective', (1 + new) / step)"
    finished = job(lines, "command.series.loss=objective")
    assert blocking(finished.cell())[0]["factor"] == pytest.approx(2), finished.stdout


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        ("if not os.path.exists(LOG): log(file=open(LOG, 'w'))", 3),
        ("file = open(LOG, 'a')\nprint('{}', file=file, flush=True) if new else log(file=file)", 3),
        ("old = open(LOG).read() if new else None\nopen(LOG, 'w').write(old) if new else log(file=open(LOG, 'w'))", 3),
        ("log(file=open(LOG, 'w'))", 0),
        ("log(file=open(LOG, 'a'))", 0),
        ("log(factor=2 if new else 1, file=open(LOG, 'a'))", 1),
    ],
    ids=["left alone", "no loss appended", "resumed and saved again", "rewritten", "appended", "appended wrongly"],
)
def test_metrics_in_a_fixed_place_count_only_as_far_as_this_run_wrote_them(job, lines, status):
    log = job.folder / "kept.jsonl"
    finished = job(f"LOG = {str(log)!r}\n{lines}", f"command.metrics={log}")
    assert finished.status == status, finished.stdout
    assert ("Have the job write to {{output_dir}}" in finished.stdout) == (status == 3)


def test_a_run_is_not_carried_on_over_an_edited_input_or_a_deleted_script(job):
    (job.folder / "rates.json").write_text("1")
    command = "python train.py --rates=rates.json"
    assert job("log()", command=command).status == 0
    (job.folder / "rates.json").write_text("2")
    edited = job(None, command=command)
    assert edited.status == 2
    assert "rates.json has been edited" in edited.stderr
    (job.folder / "rates.json").write_text("1")
    (job.folder / "train.py").unlink()
    deleted = job(None, command=command)
    assert deleted.status == 2
    assert "train.py has been deleted" in deleted.stderr


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ({"run": "sh run.sh"}, {"run.sh", "sub/train.py", "sub/model.py"}),
        ({"run": "train a.yaml", "prepare": "tokenize a.yaml"}, {"a.yaml", "my data.jsonl"}),
        ({"run": "train {{config}}", "config": "a.yaml"}, {"my data.jsonl"}),
        ({"run": "train --config-dir conf"}, {"conf/small.json"}),
        ({"run": "train conf/{{size}}.json"}, {"conf/small.json"}),
        ({"run": "train --output_file old.log --log-file=old.log >old.log 2>>old.log | tee old.log"}, set()),
        ({"run": f'train {"x" * 5000} "unclosed'}, set()),
    ],
)
def test_the_files_that_a_command_reads_are_told_from_those_it_writes(tmp_path, monkeypatch, command, names):
    files = {"run.sh": "cd sub && python train.py", "a.yaml": "data: [{path: 'my data.jsonl'}]\noutput: old.log"}
    for name in (*files, "sub/train.py", "sub/model.py", "my data.jsonl", "conf/small.json", "old.log"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(files.get(name, ""))
    monkeypatch.chdir(tmp_path)
    assert set(command_files.digests(CommandSettings(**command))) == {str(tmp_path / name) for name in names}


@pytest.mark.parametrize(("flag", "precision", "status"), [("", "fp32", 1), ("--bf16", "bf16", 0)])
def test_an_auto_precision_is_named_and_judged_as_the_command_sets_it(job, flag, precision, status):
    (job.folder / "auto.json").write_text(json.dumps({"bf16": {"enabled": "auto"}}))
    command = f"python train.py {{{{ds_config}}}} {flag}"
    finished = job(
        "log_by_step(lambda step: 1.003 if new and step == 4 else 1)", "ds_config=auto.json", command=command
    )
    assert finished.cell()["axes"]["precision"] == precision
    assert finished.status == status


@pytest.mark.parametrize(
    ("words", "precision"),
    [
        ("--bf16 True", "bf16"),
        ("--bf16 False", "fp32"),
        ("--bf16=false", "fp32"),
        ("--bf16_full_eval", "fp32"),
        ("--mixed_precision fp16", "fp16"),
        ("# --bf16", "fp32"),
        ("sft.yaml", "bf16"),
        ("sets.py", "bf16"),
        ("offers.py", "fp32"),
    ],
)
def test_the_ways_in_which_a_job_turns_half_precision_on(tmp_path, monkeypatch, words, precision):
    auto = json.dumps({half: {"enabled": "auto"} for half in ("bf16", "fp16")})
    files = {"auto.json": auto, "sft.yaml": "bf16: true", "sets.py": "f(bf16=True)", "offers.py": "add('--bf16')"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    (cell,) = request.read([f"command=train {{{{ds_config}}}} {words}", "ds_config=auto.json"]).plan.cells
    assert cell.axes["precision"] == precision
    assert cell.ds_config["bf16"] == {"enabled": "auto"}


def test_a_job_that_the_probes_cannot_read_says_that_it_rests_on_its_logs(job):
    finished = job("log()")
    assert finished.status == 0
    assert (
        "It rests on its logs alone. The probes could not read it, since they do not fit this torch" in finished.stdout
    )


def test_a_gross_slowdown_blocks_though_the_job_logs_no_time(job):
    finished = job("import time; time.sleep(6 if new else 0); log()")
    assert finished.status == 1, finished.stdout
    assert blocking(finished.cell())[0]["measure"] == "command_seconds"


def test_a_crash_names_the_fields_that_pydantic_refuses(job):
    message = "1 validation error for Config\\nlearning_rate\\n  Field required [type=missing, input_value={}]"
    finished = job(f"log()\nif new: raise ValueError('{message}')")
    assert "for Config learning_rate Field required" in blocking(finished.cell())[0]["summary"]


def test_minimize_drops_the_settings_of_a_commands_configs_that_its_fault_does_not_need(job, tmp_path):
    (job.folder / "job.yaml").write_text(
        "packing: true\ntargets:\n  - q_proj\n  - v_proj\nds: {{ds_config}}\nnotes: none\n"
    )
    (job.folder / "ds.json").write_text(
        '{"zero_optimization": {"stage": 2, "overlap_comm": true}, "steps_per_print": 5}'
    )
    lines = """
text = open(sys.argv[1]).read()
zero = json.load(open(text.split("ds: ")[1].split()[0]))["zero_optimization"]
log(factor=1.5 if new and "packing" in text and zero["stage"] >= 1 and zero.get("overlap_comm") else 1)
"""
    settings = ("command.config=job.yaml", "ds_config=ds.json")
    finished = job(lines, *settings, command="python train.py {{config}}", verb=["minimize"])
    assert finished.status == 0, finished.stdout + finished.stderr
    needed = json.loads((finished.out / "minimize.json").read_text())["needed"]
    assert needed == {"zero_stage": 1, "zero_optimization.overlap_comm": True, "command.config.packing": "true"}
    assert (finished.out / "reproducer/config.yaml").read_text().startswith("packing: true\nds: ")
