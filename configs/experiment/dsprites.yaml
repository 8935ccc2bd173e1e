# @package _global_
defaults:
  - override /model: resnet18

data:
  _target_: circe_torch.experiments.data.paper.dsprites
  path: dsprites/dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz
  shortcut: linear # or tricky, cone
  noise: 4.0

batch_size: 1024
optimizer:
  learning_rate: 1e-4
trainer:
  max_steps: 86400 # 200 epochs
