<?xml version="1.0" encoding="utf-8"?>
<testsuites name="qualification" tests="4" time="15.225" failures="2" errors="0" skipped="0">
  <testsuite name="deepspeed 0.18.3 -&gt; 0.18.2" timestamp="2027-01-01T02:26:56" tests="4" time="15.225" failures="2" errors="0" skipped="0">
    <testcase classname="deepspeed=0.18.2" name="tiny-llama-z3-n1-fp32" time="1.046" />
    <testcase classname="deepspeed=0.18.2" name="tiny-llama-z3-n2-fp32" time="2.874" />
    <testcase classname="deepspeed=0.18.2" name="tiny-llama-z3-hpz2-n1-fp32" time="8.219">
      <failure type="regression" message="Step 1, forward: the first wrong output is that of model.embed_tokens, whose gathered weight differs from the loaded one on ranks 0 and 1. The value is not finite. Loss is not finite at step 1 (NaN, expected 1.04 +/- 2e-06).">Outcome: regression
candidate, loss, step 1: Loss is not finite at step 1 (NaN, expected 1.04 +/- 2e-06).
candidate, grad_norm, step 1: Gradient norm leaves the reference at step 1 (1.414, expected 2.47 +/- 1e-05), off by 43% where the limit is 0.0005%.
candidate, grad_norm, step 1: Gradient norm, measured from the gradients, is not finite at step 1 (NaN, expected 2.47 +/- 1e-05).
candidate, gradients, step 1: The first gradients are not finite at step 1 in 21 of 21 tensors; the worst is lm_head.weight.
candidate, update, step 4: The updates are not finite by step 4 in 21 of 21 tensors; the worst is lm_head.weight.
candidate, loss, step 6: Evaluation loss is not finite at step 6 (NaN, expected 1.22 +/- 3e-06).
candidate, optimizer, step 12: Adam's second moments are not finite at step 12 in 21 of 21 tensors; the worst is lm_head.weight.
python -m runner +sweep=hpz cache=false baseline.deepspeed=0.18.3 candidate.deepspeed=0.18.2 cells=tiny-llama-z3-hpz2-n1-fp32</failure>
    </testcase>
    <testcase classname="deepspeed=0.18.2" name="tiny-llama-z3-hpz2-n2-fp32" time="3.086">
      <failure type="regression" message="Loss is not finite at step 1 (NaN, expected 1.04 +/- 2e-06).">Outcome: regression
candidate, loss, step 1: Loss is not finite at step 1 (NaN, expected 1.04 +/- 2e-06).
candidate, grad_norm, step 1: Gradient norm leaves the reference at step 1 (1.414, expected 2.47 +/- 1e-05), off by 43% where the limit is 0.0005%.
candidate, grad_norm, step 1: Gradient norm, measured from the gradients, is not finite at step 1 (NaN, expected 2.47 +/- 1e-05).
candidate, gradients, step 1: The first gradients are not finite at step 1 in 21 of 21 tensors; the worst is lm_head.weight.
candidate, update, step 4: The updates are not finite by step 4 in 21 of 21 tensors; the worst is lm_head.weight.
candidate, loss, step 6: Evaluation loss is not finite at step 6 (NaN, expected 1.22 +/- 3e-06).
candidate, optimizer, step 12: Adam's second moments are not finite at step 12 in 21 of 21 tensors; the worst is lm_head.weight.
python -m runner +sweep=hpz cache=false baseline.deepspeed=0.18.3 candidate.deepspeed=0.18.2 cells=tiny-llama-z3-hpz2-n2-fp32</failure>
    </testcase>
  </testsuite>
</testsuites>
<!-- format 1 -->
