penalty:
  _target_: circe_torch.KCI
weight: auto
