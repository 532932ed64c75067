"""What `bundle` refuses before it fetches anything. tests/training/test_bundle.py makes and runs a real one."""

import json
import platform
import shutil
import subprocess
import sys

import pytest

from runner.bundle import entry, target


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["candidate.deepspeed=0.18.3"], "where the bundle's folder should be"),
        (["out", "--python-version", "2.7"], "Write it as 3.12"),
        (["out", "--platform", "win_amd64"], "Write manylinux_2_N_x86_64"),
        (["out", "--installed", "missing.txt"], "pip list --format=freeze"),
        (["out", "--installed", "table.txt"], "line 1, is not NAME==VERSION"),
        (["out", "--python-version", "3.12", f"baseline.python={sys.executable}"], "Leave out the other options"),
        (["."], "holds other files than a bundle's"),
    ],
)
def test_bad_options_name_the_cure_and_lose_nothing(cli, tmp_path, arguments, message):
    (tmp_path / "table.txt").write_text("Package Version\n------- -------\ntorch 2.11.0\n")
    status, _, said = cli("bundle", *arguments)
    assert status == 2
    assert message in said
    assert [path.name for path in tmp_path.iterdir()] == ["table.txt"]


def test_a_list_of_packages_reads_as_it_is_saved(tmp_path):
    text = "\ufeff# from the cluster\r\nPyYAML==6.0.1\r\n\r\ntorch==2.11.0+cu130 \r\ndistro-info==1.1build1"
    (tmp_path / "there.txt").write_bytes(text.encode())
    assert target.describe(None, None, tmp_path / "there.txt").versions == {"pyyaml": "6.0.1", "torch": "2.11.0+cu130"}


def test_a_platform_takes_the_wheels_of_every_older_glibc():
    tags = target.platform_tags(target.describe("3.12", "manylinux_2_28_aarch64", None))
    assert tags[0] == "manylinux_2_28_aarch64"
    assert "manylinux2014_aarch64" in tags
    assert "manylinux_2_31_aarch64" not in tags


@pytest.mark.parametrize(
    ("facts", "message"),
    [({"python": "3.99"}, "is for Python 3.99"), ({"left_out": ["not-installed"]}, "leaves out not-installed")],
)
def test_a_bundle_refuses_another_python_than_it_was_made_for(tmp_path, facts, message):
    shutil.copy(entry.__file__, tmp_path / "__main__.py")
    usual = {"python": "{}.{}".format(*sys.version_info), "machine": platform.machine(), "left_out": []}
    (tmp_path / entry.FACTS).write_text(json.dumps(usual | facts))
    done = subprocess.run([sys.executable, tmp_path, "plan"], capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr
