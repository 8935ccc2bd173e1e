# @package _global_
# ROC AUC and level as the conditioning variable widens.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.post_nonlinear.run
  seed: ${seed}
  trials: 12
  rows: 1000
  columns: [5, 20, 150]
  tests: [ccit] # or add kci, split_kci, causallearn_kci, causallearn_rcit
