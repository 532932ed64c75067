# A first look: each ZeRO stage once, each through another driver.
steps: 6
paired:
  - zero_stage: [0, 1, 2, 3]
    driver: [engine_manual, accelerate, trainer, engine]
    grad_accum: [4, 1, 4, 1]
    hpz: [1, 1, 1, 2]
on_gpus:
  overlap_comm: [true]
exclude:
  - {overlap_comm: true, zero_stage: [0, 3]}  # stage 0 has none, and stage 3 overlaps by default
