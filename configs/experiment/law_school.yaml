# @package _global_
goal: fairness

data:
  _target_: circe_torch.experiments.data.fairness.law_school

model:
  hidden: [64]
trainer:
  max_steps: 500
