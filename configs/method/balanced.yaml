# Draws all groups equally often.
baseline:
  _target_: circe_torch.experiments.baselines.BalancedSampling
