# @package _global_
defaults:
  - override /model: convnet

data:
  _target_: circe_torch.experiments.data.synthetic.sprites
  shortcut: linear # or tricky, cone
  rows: 20000
  held_out: 2000
