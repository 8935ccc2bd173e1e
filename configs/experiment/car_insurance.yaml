# @package _global_
# Premiums and minority status given risk: real p-values and a simulated null.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.car_insurance.run
  seed: ${seed}
  shuffles: 1 # for each company
  states: [ca, il, mo, tx]
  tests: [split_kci, kci]
