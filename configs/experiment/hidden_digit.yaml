# @package _global_
# A true null that no test can pass.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.hidden_digit.run
  seed: ${seed}
  trials: 20
  rows: 300
  digits: [1, 2, 4, 8, 16]
  tests: [split_kci, kci, gcm, ccit]
