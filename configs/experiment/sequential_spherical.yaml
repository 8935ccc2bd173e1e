# @package _global_
# The sequential test's stopping times for two coordinates of a sphere.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.sequential.spherical
  seed: ${seed}
  trials: 20
  rows: 10000
  dimensions: [3, 6, 9, 12, 15]
  payoffs: [hsic, rank]
