# @package _global_
# The sequential test's stopping times for Y = slope * X + noise.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.sequential.gaussian
  seed: ${seed}
  trials: 100
  rows: 2000
  slopes: [0.0, 0.0556, 0.1111, 0.1667, 0.2222, 0.3333, 0.5]
  kernels: [paper] # or [paper, default]
