# @package _global_
# Power and false rejections against the weight kernel's lengthscale.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.weight_lengthscale.run
  seed: ${seed}
  trials: 100
  rows: 200
  regression_rows: 200
  frequency: 2.0
  lengthscales: [0.03, 0.1, 0.3, 0.6, 1.0, 2.0, 4.0, 10.0]
