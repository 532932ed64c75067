"""Config files and overrides that are too large, too deep or circular."""

import pytest

from runner.errors import UsageError
from runner.judge import known_issues
from runner.plan import request


def levels(first, template):
    """Ten keys, each made from the one before it by `template`."""
    lines = [template.replace("THIS", f"a{level}").replace("LAST", f"a{level - 1}") for level in range(1, 10)]
    return "\n".join([f"a0: {first}", *lines])


PAST_THE_YAML_LIMITS = {
    "aliases": (levels("&a0 [1]", "THIS: &THIS [" + "*LAST," * 9 + "]"), "over 100,000 values"),
    "merges": (levels("&a0 {k: 1}", "THIS: &THIS {<<: [" + "*LAST," * 9 + "]}"), "over 100,000 values"),
    "long aliases": (f"a: &a {'x' * 2000}\nb: [{'*a,' * 1000}]", "over 1,048,576 characters"),
    "own alias": ("a: &a [*a]", "deeper than the limit of 32"),
    "deep aliases": (levels("&a0 1", "THIS: &THIS [[[[[*LAST]]]]]"), "deeper than the limit of 32"),
    "deep": ("a: " + "[" * 5000 + "]" * 5000, "deeper than the limit of 32"),
    "huge": ("# comment\n" * 200_000, "limit of 1 MiB"),
}
BAD_CONFIGS = PAST_THE_YAML_LIMITS | {
    "text interpolations": (levels("x", "THIS: " + "${.LAST}" * 9), "which is the limit"),
    "list interpolations": (levels("[1]", "THIS: [" + "'${..LAST}'," * 9 + "]"), "which is the limit"),
    "selections": (levels("x", "THIS: " + "${oc.select:.LAST}" * 9), "which is the limit"),
    "deep interpolation": ("a: " + "${" * 2000 + "b" + "}" * 2000, "deeper than the limit of 32"),
    "circular interpolation": ("a: ${.b}\nb: ${.a}", "Recursive interpolation"),
    "interpolation of its parent": ("a: ['${..a}']", "(?i)refers to itself|parent node"),
    "includes itself": ("defaults: [bad]", "includes itself"),
    "list": ("- 1", "holds no keys"),
    "number": ("1", "holds no keys"),
    "long number": ("a: " + "1" * 5000, "cannot be read"),
    "wrong tag": ("a: !!bool maybe", "does not fit its !! tag"),
    "not text": (b"a: \xff", "not UTF-8"),
}
USING = {"sweep": "+sweep=bad", "site": "site=bad", "stack": "stack=bad", "model": "matrix.model=bad"}


@pytest.mark.parametrize(
    ("group", "case"),
    [
        *(("sweep", case) for case in BAD_CONFIGS),
        *(
            (group, case)
            for group in ("site", "stack", "model")
            for case in ("aliases", "deep", "text interpolations", "list")
        ),
    ],
)
def test_a_bad_config_file_is_refused_by_name(config_dir, group, case):
    text, cause = BAD_CONFIGS[case]
    with pytest.raises(UsageError, match=cause) as refusal:
        request.read(["matrix.hpz=1", USING[group]], [config_dir(**{f"{group}__bad": text})])
    assert f"{group}/bad.yaml" in str(refusal.value)


@pytest.mark.parametrize("case", PAST_THE_YAML_LIMITS)
def test_waivers_past_the_limits_are_refused_by_name(tmp_path, case):
    text, cause = PAST_THE_YAML_LIMITS[case]
    (tmp_path / "waivers.yaml").write_text(text)
    with pytest.raises(UsageError, match=rf"waivers\.yaml.*{cause}"):
        known_issues.read(tmp_path / "waivers.yaml")


def test_a_bad_file_that_the_run_does_not_use_is_left_alone(config_dir):
    files = {f"sweep__bad{number}": text for number, (text, _) in enumerate(BAD_CONFIGS.values())}
    assert request.read(["+sweep=hpz"], [config_dir(**files)]).plan == request.read(["+sweep=hpz"]).plan


def test_a_bad_file_is_refused_when_another_includes_it(config_dir):
    folder = config_dir(sweep__mine="defaults: [bad]", sweep__bad=BAD_CONFIGS["aliases"][0])
    with pytest.raises(UsageError, match=r"bad\.yaml.*over 100,000 values"):
        request.read(["+sweep=mine"], [folder])


def test_files_that_include_each_other_are_refused(config_dir):
    folder = config_dir(sweep__mine="defaults: [{/site@other: theirs}]", site__theirs="defaults: [/sweep/mine]")
    with pytest.raises(UsageError, match="sweep/mine -> site/theirs -> sweep/mine"):
        request.read(["+sweep=mine"], [folder])


def test_includes_that_multiply_are_refused(config_dir):
    files = {f"sweep__s{level}": f"defaults: [s{level + 1}@a, s{level + 1}@b]" for level in range(30)}
    with pytest.raises(UsageError, match=r"s0\.yaml includes over 100 files"):
        request.read(["+sweep=s0"], [config_dir(**files, sweep__s30="")])


def test_aliases_interpolations_and_includes_within_the_limits_work(config_dir, monkeypatch):
    monkeypatch.setenv("MY_SEED", "7")
    sweep = "defaults: [hpz, _self_, {override /launcher: slurm}]\n"
    sweep += "steps: &n 8\ntries: *n\nseq_len: ${steps}\nseed: ${oc.env:MY_SEED}"
    settings = request.read(["+sweep=mine"], [config_dir(sweep__mine=sweep)]).settings
    assert settings.launcher.name == "slurm"
    assert settings.tries == 8
    assert settings.seq_len == 8
    assert settings.seed == 7


@pytest.mark.parametrize(
    "override",
    ["only=" + "[" * 3000 + "]" * 3000, "control=" + "{a:" * 3000, "a." * 3000 + "a=1", "~steps=" + "[" * 3000],
    ids=["list", "mapping", "key", "deletion"],
)
def test_a_deeply_nested_override_gets_exit_2(cli, override):
    status, _, err = cli("plan", "+sweep=hpz", override)
    assert status == 2
    assert "deeper than the limit of 32" in err
