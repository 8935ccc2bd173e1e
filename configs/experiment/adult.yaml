# @package _global_
goal: fairness

data:
  _target_: circe_torch.experiments.data.fairness.adult

model:
  hidden: [64]
trainer:
  max_steps: 1000
