# @package _global_
# The classifier test's false rejections and power on each problem.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.level_power.by_problem
  seed: ${seed}
  trials: 20
  power_trials: 10
  rows: 1000
  tests: [ccit]
  problems: null # all eleven, and "extreme"
