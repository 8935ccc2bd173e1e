baseline:
  _target_: circe_torch.experiments.baselines.Adversarial
weight: 1
