baseline:
  _target_: circe_torch.experiments.baselines.GroupDRO
weight: 0.01 # the step size of the groups' weights
