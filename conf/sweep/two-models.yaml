# A frozen model beside a trained one, as in preference training (transformers issue 45137).
# That fault shows only where the kernels package is installed, so pin it: baseline.kernels=0.12.3.
steps: 6
matrix:
  zero_stage: [2, 3]
  scenario: [two_models]
