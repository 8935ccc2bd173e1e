penalty:
  _target_: circe_torch.GCM
weight: auto
