# @package _global_
# The sequential test's false alarms over long runs.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.sequential.false_alarms
  seed: ${seed}
  trials: 60
  rows: 10000
