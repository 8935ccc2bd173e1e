# @package _global_
# False rejections and power against the number of rows.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.level_power.against_rows
  seed: ${seed}
  trials: 33
  rows: [100, 250, 600]
  tests: [split_kci, kci, gcm]
  problems: null # all eleven, in turn
