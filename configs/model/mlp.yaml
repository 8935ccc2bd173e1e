_target_: circe_torch.experiments.models.mlp
hidden: [64, 64]
