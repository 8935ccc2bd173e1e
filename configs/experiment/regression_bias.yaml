# @package _global_
# Why CIRCE and a gamma-approximated KCI fail as tests.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.regression_bias.run
  seed: ${seed}
  trials: 40
  problem: circle
  regression_rows: [50, 100, 200, 400]
  tested_rows: [50, 200, 400, 800]
  fixed_regression_rows: 100
  fixed_tested_rows: 200
