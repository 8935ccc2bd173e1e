_target_: circe_torch.experiments.models.ResNet18
pretrained: false
