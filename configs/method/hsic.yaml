penalty:
  _target_: circe_torch.HSIC
weight: auto
