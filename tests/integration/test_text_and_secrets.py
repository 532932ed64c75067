"""Users' text stays text, their tokens are stored nowhere, and a stranger's run folder runs nothing."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest

from runner.cli.arguments import VERBS
from runner.errors import UsageError
from runner.plan import request
from tests.support.launcher_rig import AWKWARD
from tests.support.light_runs import holding, served
from tests.support.package_index import checkout, git, wheel
from tests.support.real_runs import qualify, verb

TOKEN = "planted-0123456789"


def test_awkward_folders_values_and_variables_reach_the_job_unharmed(light, tmp_path, monkeypatch):
    (odd := tmp_path / AWKWARD).mkdir()
    monkeypatch.setenv("QUALIFY_CACHE", str(odd / "cache"))
    monkeypatch.setenv("TMPDIR", str(odd))
    (tmp_path / "conf/sweep").mkdir()
    (tmp_path / "conf/sweep/odd.yaml").write_text(json.dumps({"matrix": {"word": [AWKWARD]}}))
    script = f'printf "%s|" {{{{word}}}} "$TEXT" {{{{output_dir}}}} >{tmp_path}/seen'
    finished = qualify(odd / "run", *light(script), "+sweep=odd", f"baseline.env.TEXT={AWKWARD}", cwd=odd)
    assert finished.status == 0, finished.stderr
    word, text, folder, _ = (tmp_path / "seen").read_text().split("|")
    assert word == AWKWARD
    assert text == AWKWARD
    assert folder.startswith(f"{odd}/run/attempts/")
    assert [verb(name, finished.out)[0] for name in ("status", "logs", "report")] == [0, 0, 0]
    assert not list(tmp_path.rglob("pwned"))


def test_a_token_in_a_git_or_index_url_is_used_and_is_nowhere_in_the_run_or_its_stacks(light, tmp_path, monkeypatch):
    for name in ("helper", "torch"):
        (folder := tmp_path / "served/simple" / name).mkdir(parents=True)
        wheel(folder, name, "2.0")
    git(checkout(tmp_path / "served/engine", ""), "update-server-info")
    with served(tmp_path / "served", TOKEN) as url:
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", f"{url}/simple")
        (tmp_path / "requirements.txt").write_text(f"--extra-index-url {url}/simple\nhelper")
        pins = [f"candidate.engine=git+{url}/engine/.git@main", f"baseline.requirements={tmp_path}/requirements.txt"]
        pins += [f"baseline.torch_index={url}/simple", f"site.env.MIRROR='{url}'"]
        pins += [f"baseline.env.DATA=https://example.org/a?x=1&token={TOKEN}-too"]
        finished = qualify(tmp_path / "run", *light('env; test -z "$NEW" || python -c "import engine"'), *pins)
        refused = qualify(tmp_path / "refused", *light(), f"candidate.engine=git+{url}/absent@main")
    assert finished.status == 0, finished.stderr
    assert refused.status == 2, finished.stderr
    assert holding(finished.out, "MIRROR=http://user:****")
    assert holding(finished.out, TOKEN) + holding(tmp_path / "cache", TOKEN) == []
    assert TOKEN not in finished.stdout + finished.stderr + refused.stderr


def test_a_command_with_a_login_in_a_url_is_refused():
    with pytest.raises(UsageError, match="A URL holds a login") as raised:
        request.read([f"command=curl https://user:{TOKEN}@example.org"])
    assert TOKEN not in str(raised.value)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_reading_a_strangers_folder_runs_nothing_of_it_and_writes_nothing_outside(light, tmp_path):
    out, mine = qualify(tmp_path / "theirs", *light()).out, tmp_path / "mine"
    (mine / "scratch").mkdir(parents=True)
    (mine / "file").write_text("mine")
    program = out / "pandas.py"
    program.write_text(f"#!{sys.executable}\nopen({str(mine / 'pwned')!r}, 'w')")
    program.chmod(0o755)
    shutil.copy(program, out / "worker/runner_worker/__init__.py")
    (out / "jobs/1/1_0_result.pkl").write_bytes(pickle.dumps(Planted(mine / "pwned")))
    for name in ("report.md", "cells.csv", "metrics.parquet", "jobs/1/more.log"):
        (out / name).unlink(missing_ok=True)
        (out / name).symlink_to(mine / "file")
    for path in (out / "run.json", out / "jobs/1/job.json"):
        stored = json.loads(path.read_text())
        for record in (*stored.get("turns", []), *(stack["lock"] for stack in stored.get("stacks", []))):
            record["python"] = str(program)
        path.write_text(json.dumps(stored))
    job_step = json.loads((out / "jobs/1/turn-1.json").read_text())
    job_step["tasks"][0]["folder"] = str(mine)
    (out / "jobs/1/turn-1.json").write_text(json.dumps(job_step))
    (out / "jobs/1/ending.json").unlink()

    readings = ["status .", "logs .", "report . --csv", "history .", "compare .:baseline . out=../both", "cancel ."]
    for reading in readings:
        result = subprocess.run([sys.executable, "-m", "runner", *reading.split()], cwd=out, capture_output=True)
        assert result.returncode == 0, result.stderr
        assert b"mine" not in result.stdout, result.stderr
    assert sorted(path.name for path in mine.iterdir()) == ["file", "scratch"]
    assert (mine / "file").read_text() == "mine"


def several(count):
    return ",".join(map(str, range(1, count + 1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"matrix.{axis}={several(2000)}" for axis in ("nodes", "hpz", "grad_accum")], "8,000,000,000 points"),
        (
            ["+sweep=release", "~optional", *(f"matrix.{axis}={several(2000)}" for axis in ("nodes", "hpz"))],
            "combinations to cover",
        ),
        (["+sweep=hpz", *(f"candidate.{name}={several(50)}" for name in "abcdef")], "15,625,000,000 candidates"),
        (["command=x {{a}} {{b}} {{c}}", *(f"matrix.{name}={several(2000)}" for name in "abc")], "above the limit"),
    ],
)
def test_what_is_too_large_to_expand_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        request.read(arguments)


@pytest.mark.parametrize("name", VERBS)
def test_each_verbs_help_has_an_example(cli, capsys, name):
    with pytest.raises(SystemExit):
        cli(name, "--help")
    assert f"example:\n  python -m runner {name} " in capsys.readouterr().out
