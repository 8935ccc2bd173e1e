_target_: circe_torch.experiments.models.convnet
channels: [8, 16]
hidden: [64]
