# @package _global_
goal: fairness

data:
  _target_: circe_torch.experiments.data.embedded.faces
  question: gender # or gender_age, age, age_brightness, age_band

model:
  hidden: [64]
optimizer:
  learning_rate: 1e-3
trainer:
  max_steps: 1000
