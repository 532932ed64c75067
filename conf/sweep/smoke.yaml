# A first look: each ZeRO stage once, each through another driver.
steps: 6
paired:
  - zero_stage: [0, 1, 2, 3]
    driver: [engine_manual, accelerate, trainer, engine]
    grad_accum: [4, 1, 4, 1]
    hpz: [1, 1, 1, 2]
