# Refits the last layer on group-balanced validation rows.
baseline:
  _target_: circe_torch.experiments.baselines.DFR
