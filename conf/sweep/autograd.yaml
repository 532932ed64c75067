# A script that calls loss.backward() and then engine.step(), beside one that calls engine.backward().
steps: 6
matrix:
  zero_stage: [1]
  precision: [bf16]
  driver: [engine, engine_autograd]
