"""Each kind of disturbance at a chosen moment. tests/training/test_chaos.py picks moments at random."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from runner.judge.judge import Criteria
from runner.protocol import process_table
from runner.scheduler.run_verdict import write_reports
from runner.store.folder import RunFolder
from tests.support.labs import results
from tests.support.light_runs import holding
from tests.support.package_index import wheel
from tests.support.real_runs import RUNNER, eventually, qualify, started, verb

SLOW_TORCH = """
import importlib.util, sys, time, types
for index in range(10):
    time.sleep(0.5)
    importlib.util.find_spec(f"part{index}")
sys.modules["torch.distributed"] = types.SimpleNamespace(TCPStore=lambda *_, **__: None, is_initialized=bool)
"""


def held_the_first_time(tmp_path):
    """The command starts a program in a session of its own, as torchrun does, and notes its id and its rank's."""
    noted = tmp_path / "pids"
    script = f"test -e {noted} || {{ echo $MY_TOKEN; setsid sleep 600 & echo $! $PPID >{noted}; wait; }}"
    return script, lambda: [*map(int, eventually(lambda: noted.exists() and noted.read_text().split()))]


def is_gone(pid):
    return not Path(f"/proc/{pid}").exists() or process_table.is_dying(pid)


@pytest.mark.parametrize(
    ("victim", "number", "said"),
    [
        (1, signal.SIGKILL, "was ended by signal 9"),
        (1, signal.SIGINT, "was interrupted by a signal"),
        (1, signal.SIGSTOP, "was stopped by a signal"),
        (0, signal.SIGSTOP, "was stopped by a signal"),
    ],
)
def test_a_signal_to_a_rank_or_its_program_is_no_crash_and_no_hang(light, tmp_path, victim, number, said):
    script, pids = held_the_first_time(tmp_path)
    controller = started(out := tmp_path / "run", *light(script), "timeouts.step=1")
    os.kill(pids()[victim], number)
    assert controller.wait() == 0
    (lost,) = [one for one in results(out).values() if one["status"] != "ok"]
    assert lost["status"] == "lost"
    assert said in lost["summary"]
    assert all(map(is_gone, pids()))


def test_a_killed_controller_leaves_no_process_and_its_successor_no_scratch_lock_or_token(light, tmp_path):
    script, pids = held_the_first_time(tmp_path)
    arguments, out = (*light(script), "baseline.env.MY_TOKEN=planted-planted"), tmp_path / "run"
    controller = started(out, *arguments)
    pids()
    second = qualify(out, *arguments)
    assert second.status == 2
    assert "Another command is running" in second.stderr
    controller.kill()
    assert eventually(lambda: all(map(is_gone, pids())), seconds=10)
    assert holding(out, "planted-planted")
    assert qualify(out, *arguments).status == 0
    assert [*out.rglob(".*"), *out.rglob("scratch"), *holding(out, "planted-planted")] == []


def test_a_program_that_an_import_started_ends_with_the_parent(light, tmp_path):
    noted = tmp_path / "pid"
    code = f"import os\nif not os.path.exists('{noted}'): os.system('sleep 600 & echo $! >{noted}; kill -9 $PPID')"
    wheel(tmp_path / "wheels", "torch", "2.0", code=code)
    assert qualify(tmp_path / "run", *light(), "isolation=fork").status == 0
    assert is_gone(int(noted.read_text()))


def test_imports_that_are_slow_but_go_on_are_no_hang(light, tmp_path):
    wheel(tmp_path / "wheels", "torch", "2.0", code=SLOW_TORCH)
    per_rank = [argument for argument in light() if argument not in ("command.per=node", "candidate.env.NEW=1")]
    qualify(tmp_path / "run", *per_rank, "procs_per_node=1", "command.silence=3", "tries=1", "confirm=false")
    assert [result["status"] for result in results(tmp_path / "run").values()] == ["ok", "ok"]


@pytest.mark.slow  # it needs a mount namespace, which not every user may make
def test_a_full_disk_is_named_and_blames_no_stack(light, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    fills = f'test -e {tmp_path}/once -o -z "$NEW" || {{ touch {tmp_path}/once; cat /dev/zero >{disk}/x; exit 1; }}'
    script = 'mount -t tmpfs -o size=16m tmpfs "$0"; "$@"; echo first $?; ls "$0/run"; rm "$0/x"; "$@"; echo second $?'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, disk, *RUNNER, *light(fills)]
    done = subprocess.run([*command, f"out={disk}/run"], capture_output=True, text=True)
    first, _, second = done.stdout.partition("QUALIFIED")
    assert "first 3" in first, done.stdout + done.stderr
    assert "second 0" in second, done.stdout + done.stderr
    assert "The disk is full" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_gigabytes_of_output_fill_no_memory(light, tmp_path):
    """Its memory is limited, so reading the log whole would fail. Printing that much is slow, which is allowed."""
    flood = 'test -z "$NEW" || { yes $(printf %01000d 0 | tr 0 x) | tr -d "\\n" | head -c 2G; echo; }'
    limited = ["prlimit", f"--data={3 << 29}", *RUNNER]
    try:
        finished = qualify(tmp_path / "run", *light(flood), "bands.step_time=10000", program=limited)
        assert finished.status == 0, finished.stderr
        with subprocess.Popen([*limited, "logs", finished.out, "command-*"], stdout=subprocess.PIPE) as logs:
            assert logs.stdout.read(2**23).endswith(b"xxx")
    finally:
        shutil.rmtree(tmp_path / "run")


def test_records_from_another_stack_or_run_never_qualify_and_are_made_anew(light, tmp_path):
    arguments = light('test -z "$NEW" || exit 1')
    sound, broken = qualify(tmp_path / "sound", *light()), qualify(tmp_path / "broken", *arguments)
    assert sound.status == 0
    assert broken.status == 1
    place = broken.out / "attempts/candidate/command-n1"
    for source in (broken.out / "attempts/baseline/command-n1", sound.out / "attempts/candidate/command-n1"):
        shutil.rmtree(place)
        shutil.copytree(source, place)
        status, said = verb("report", broken.out)
        assert status == 3
        assert "belong to another run, stack or task" in said
    assert verb("compare", sound.out, broken.out, f"out={tmp_path / 'compared'}")[0] == 3
    assert qualify(broken.out, *arguments).status == 1


def test_a_run_does_not_qualify_while_any_one_of_its_records_is_cut_short(light, tmp_path):
    out = qualify(tmp_path / "run", *light()).out
    files = [path for path in (out / "attempts").rglob("*.json*") if path.name != "ds_config.json"]
    assert {path.relative_to(out).parts[2] for path in files} == {"survey", "command-n1"}
    run = RunFolder(out)
    for path in files:
        whole = path.read_bytes()
        path.write_bytes(whole[:-9])
        assert write_reports(run, run.manifest(), Criteria()).qualified is None, path
        path.write_bytes(whole)
    shutil.rmtree(out / "attempts/candidate/survey")
    status, said = verb("report", out)
    assert status == 3
    assert "UNDECIDED" in said
    assert "the stacks' checks or the inputs are not done" in said
    assert qualify(out, *light()).status == 0


def test_damage_to_the_one_attempt_that_went_wrong_does_not_let_a_flaky_cell_pass(light, tmp_path):
    arguments = light(f'test -e {tmp_path}/once -o -z "$NEW" || {{ touch {tmp_path}/once; exit 1; }}')
    out = tmp_path / "run"
    assert list(qualify(out, *arguments).outcomes.values()) == ["flaky"]
    attempts = out / "attempts/candidate/command-n1"
    alone = shutil.copytree(out, tmp_path / "alone") / attempts.relative_to(out)
    for damaged in (attempts / "1/result.json", attempts / "2/result.json", alone / "1/task.json"):
        os.truncate(damaged, 10)
    shutil.rmtree(alone / "2")
    for again in (qualify(folder, *arguments) for folder in (out, tmp_path / "alone")):
        assert again.status == 3
        assert "an attempt went wrong" in again.cells[0]["reason"]
        assert verb("compare", f"{again.out}:baseline", again.out, f"out={again.out}-compared")[0] == 3


def test_a_run_is_not_carried_on_over_an_edit_to_a_module_beside_the_script(light, tmp_path):
    (job := tmp_path / "job/parts").mkdir(parents=True)
    (job / "layers.py").write_text("")
    (job.parent / "train.py").write_text("import parts.layers")
    assert qualify("run", *light("python train.py"), cwd=job.parent).status == 0
    (job / "written_by_the_job.py").write_text("")
    assert qualify("run", *light("python train.py"), cwd=job.parent).status == 0
    (job / "layers.py").write_text("raise ValueError")
    assert "layers.py has been edited" in qualify("run", *light("python train.py"), cwd=job.parent).stderr


@pytest.mark.parametrize(("steps", "status"), [(2, 0), (3, 3)])
def test_a_command_that_always_aborts_passes_only_if_it_reached_its_last_step(light, tmp_path, steps, status):
    *others, command = light(": {{steps}}")
    aborts = "echo terminate called without an active exception; kill -ABRT $$"
    assert qualify(tmp_path / "run", *others, f"{command}; {aborts}", f"steps={steps}").status == status


PARKS_A_THREAD = """
import ctypes, signal, threading
def park():
    ctypes.CDLL(None).prctl(15, b"pt_gloo_runloop", 0, 0, 0)
    signal.pause()
threading.Thread(target=park).start()
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="pause() is a system call of its own only there")
def test_a_command_that_is_stuck_as_python_exits_is_judged_by_its_log(light, tmp_path):
    (script := tmp_path / "parks.py").write_text(PARKS_A_THREAD)
    *others, command = light(": {{steps}}")
    done = qualify(tmp_path / "run", *others, f"{command}; python {script}", "steps=2", "command.silence=30")
    assert done.status == 0, done.stdout
    assert "aborted as it exited" in done.stdout, done.stdout


def test_an_abort_at_exit_does_not_hide_the_exception_before_it(light, tmp_path):
    (last_words := tmp_path / "last_words").write_text(
        "[rank0]: Traceback (most recent call last):\n[rank0]: KeyError: saving\n"
        "terminate called without an active exception\n"
    )
    *others, command = light(": {{steps}}")
    done = qualify(tmp_path / "run", *others, f"{command}; cat {last_words}; kill -ABRT $$", "steps=2")
    assert done.status != 0, done.stdout
    assert "KeyError: saving" in done.stdout, done.stdout


def test_a_controller_on_a_machine_that_flock_does_not_reach_holds_the_run_until_it_falls_silent(light, tmp_path):
    (out := tmp_path / "run").mkdir()
    (out / ".lock").write_text("elsewhere 1")
    (out / ".0123.partial").write_text(json.dumps({"cut": "short"})[:5])
    assert "Another command is running" in qualify(out, *light()).stderr
    os.utime(out / ".lock", (time.time() - 61,) * 2)
    assert qualify(out, *light()).status == 0
    assert list(out.glob(".*")) == []


def test_a_lock_is_held_by_one_process_at_a_time_though_each_removes_its_file(tmp_path):
    script = (
        "import pathlib, sys; from runner import locks; count = pathlib.Path(sys.argv[1])\n"
        "for _ in range(100):\n"
        "    with locks.held(count.with_suffix('.lock')): count.write_text(str(int(count.read_text()) + 1))"
    )
    (count := tmp_path / "count").write_text("0")
    rivals = [subprocess.Popen([sys.executable, "-c", script, count]) for _ in range(4)]
    assert [one.wait() for one in rivals] == [0] * 4
    assert count.read_text() == "400"
    assert list(tmp_path.iterdir()) == [count]
