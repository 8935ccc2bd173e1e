# @package _global_
defaults:
  - override /model: resnet18

data:
  _target_: circe_torch.experiments.data.paper.yale_b
  path: ExtendedYaleB
  noise: 2.0
  size: 224

model:
  pretrained: true
optimizer:
  learning_rate: 1e-3
trainer:
  max_steps: 24500 # 500 epochs
