# @package _global_
# Your own function of a seed, which returns a circe_torch.experiments.data.task.Task.
data:
  _target_: ???
