# Keeps as many rows of each group as the smallest has.
baseline:
  _target_: circe_torch.experiments.baselines.Subsampling
