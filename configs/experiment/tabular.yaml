# @package _global_
data:
  _target_: circe_torch.experiments.data.synthetic.tabular
  shortcut: linear # or tricky, cone
  rows: 20000
  held_out: 5000
