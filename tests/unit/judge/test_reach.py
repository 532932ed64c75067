"""What the verdict says of the code and the config keys that changed."""

import json
from dataclasses import replace

from runner.judge.known_issues import KnownIssue
from runner.protocol.source_lines import line_digest
from runner.report import changes
from runner.store.attempt import STACK_CHECK, Attempt
from tests.support.fake_evidence import Run, ended, healthy, scaled

FILE = "deepspeed/runtime/engine.py"
GONE = "this DeepSpeed has no key dump_state"


def listing(**functions):
    """Each function begins ten lines after the last."""
    rows = [
        [name, 10 * number, "".join(line_digest(line.encode()) for line in lines.split(";"))]
        for number, (name, lines) in enumerate(functions.items(), start=1)
    ]
    return json.dumps({FILE: rows})


def with_stack_facts(run, old, new):
    for stack, facts in (("baseline", old), ("candidate", new)):
        run.set(stack, Attempt("", "", 1, "ok", facts=facts), task=STACK_CHECK)
    return run


def upgraded(candidate_attempt):
    old = listing(step="a;b;c", save="d;e", moved="f;g")
    new = listing(step="a;B;c", save="d;e;x;y;z", added="h;i", renamed="f;g")
    return with_stack_facts(Run(), {"functions": old}, {"functions": new}).set("candidate", candidate_attempt)


def test_it_counts_the_changed_functions_that_ran_and_lists_the_largest_that_did_not():
    run = upgraded(replace(healthy(11), reached=(f"{FILE}:10", f"{FILE}:40")))
    (reach,) = run.verdict().reach
    assert reach.packages[0].model_dump() == {
        "package": "deepspeed",
        "functions": 4,
        "functions_run": 2,
        "changed": 3,
        "changed_run": 1,
        "changed_lines": 6,
        "changed_lines_run": 1,
    }
    assert changes.sentences(run.verdict(), run.manifest.candidates[0]) == [
        "deepspeed: the cells ran 1 of the 3 functions that changed, with 16% of the changed lines.",
        "The largest changes that no cell ran: save (3 lines) and added (2 lines).",
    ]


def test_a_cell_that_crashed_reaches_nothing():
    (reach,) = upgraded(replace(ended("crash"), reached=(f"{FILE}:10",))).verdict().reach
    assert reach.packages[0].functions_run == 0


def test_keys_that_are_new_or_gone_or_have_another_default_are_reported():
    def schema(keys):
        return {"config_schema": {"keys": keys, "optimizers": ["adam"], "schedulers": {}}}

    old = schema({"gradient_clipping": {"default": 0}, "amp.enabled": {}, "amp.level": {}, "zero.same": {}})
    new = schema({"gradient_clipping": {"default": 1}, "zero.same": {}, "zero.novel": {}})
    run = with_stack_facts(Run(), old, new)
    assert changes.sentences(run.verdict(), run.manifest.candidates[0]) == [
        "New defaults in DeepSpeed's config: gradient_clipping from 0 to 1.",
        "Gone from DeepSpeed's config: amp.",
        "New in DeepSpeed's config: zero.novel.",
    ]


def test_a_key_that_is_gone_blocks_only_if_the_user_named_it():
    assert Run("matrix.ds.dump_state=true").set("candidate", ended("unsupported", GONE)).cell().outcome == "regression"
    optional = Run("optional={keys:[{ds.dump_state:true}]}")
    assert optional.set("candidate", ended("unsupported", GONE)).cell().outcome == "skipped"
    assert optional.set("candidate", ended("unsupported", "DeepSpeed refuses this")).cell().outcome == "regression"


def test_failing_cells_are_told_apart_by_the_key_that_they_set():
    run = Run("matrix.ds.dump_state=true,default").set("candidate", ended("crash"))
    assert run.verdict().groups[0].condition == "The one cell with ds.dump_state=true fails. The other one passes."


def test_a_known_fault_in_an_optional_feature_that_the_baseline_lacks_does_not_block_and_an_unknown_one_does():
    run = Run("optional={keys:[{ds.dump_state:true}]}")
    run.set("baseline", ended("unsupported", GONE)).set("candidate", ended("crash"))
    issue = KnownIssue(title="It breaks", symptom={"signal": "crash", "message": "broke"})
    assert run.cell().outcome == "fail"
    assert run.cell([issue]).outcome == "skipped"
    assert run.cell([issue]).reason.endswith("a known issue in it: It breaks.")


def test_a_cell_that_is_skipped_reaches_nothing():
    run = Run("optional={keys:[{ds.dump_state:true}]}")
    with_stack_facts(run, {"functions": listing(step="a")}, {"functions": listing(step="b")})
    run.set("baseline", ended("unsupported", GONE))
    run.set("candidate", replace(scaled(healthy(11), 2, "loss"), reached=(f"{FILE}:10",)))
    issue = KnownIssue(title="It is wrong", symptom={"signal": "loss"})
    assert run.verdict().reach[0].packages[0].functions_run == 1
    assert run.cell([issue]).outcome == "skipped"
    assert run.verdict([issue]).reach[0].packages[0].functions_run == 0


def test_an_argument_that_only_the_baseline_has_is_reported_though_its_optional_cell_is_skipped():
    lacks_it = ended("unsupported", "this LoraConfig has no key use_dora")
    run = Run("optional={peft:[{adapter:lora,peft.use_dora:true}]}").set("candidate", lacks_it)
    assert run.cell().outcome == "skipped"
    assert changes.sentences(run.verdict(), run.manifest.candidates[0]) == ["Gone from LoraConfig: use_dora."]
    assert run.set("baseline", lacks_it).verdict().key_changes == []
