penalty:
  _target_: circe_torch.CIRCE
weight: auto
