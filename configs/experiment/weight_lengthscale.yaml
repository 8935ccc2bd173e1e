# @package _global_
# Power and false rejections against the weight kernel's lengthscale.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.weight_lengthscale.run
  seed: ${seed}
  trials: 60
  rows: 200
  regression_rows: [40, 200]
  frequency: 2.0
  lengthscales: [0.01, 0.1, 0.6, 2.0, 10.0]
