penalty:
  _target_: circe_torch.HSCIC
weight: 1000 # AutoWeight cannot steer a penalty that is never negative
