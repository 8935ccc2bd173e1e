"""The experiments' networks. Each takes the shape of one input and the number of outputs."""

import math
from collections.abc import Sequence

from torch import Tensor, nn


def mlp(input_shape: Sequence[int], outputs: int, hidden: Sequence[int] = (64, 64)) -> nn.Module:
    """A ReLU network on the flattened input."""
    layers: list[nn.Module] = [nn.Flatten()]
    width = math.prod(input_shape)
    for units in hidden:
        layers += [nn.Linear(width, units), nn.ReLU()]
        width = units
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def convnet(
    input_shape: Sequence[int],
    outputs: int,
    channels: Sequence[int] = (8, 16),
    hidden: Sequence[int] = (64,),
) -> nn.Module:
    """Strided convolutions, each halving the image, then hidden layers."""
    if len(input_shape) != 3:
        raise ValueError(f"model=convnet needs images; got inputs of shape {tuple(input_shape)}")
    depth, height, width = input_shape
    layers: list[nn.Module] = []
    for filters in channels:
        layers += [nn.Conv2d(depth, filters, 4, stride=2, padding=1), nn.ReLU(inplace=True)]
        depth, height, width = filters, height // 2, width // 2
    return nn.Sequential(*layers, mlp((depth, height, width), outputs, hidden))


class ResNet18(nn.Module):
    """torchvision's ResNet-18 on 8-bit grey or colour images, optionally with ImageNet weights."""

    def __init__(self, input_shape: Sequence[int], outputs: int, pretrained: bool = False) -> None:
        from torchvision import models, transforms  # slow to import, and seldom needed

        super().__init__()
        if len(input_shape) != 3 or input_shape[0] not in (1, 3):
            raise ValueError(f"ResNet18 needs images of 1 or 3 channels; got {tuple(input_shape)}")
        weights = models.ResNet18_Weights.IMAGENET1K_V1
        imagenet = weights.transforms()
        self.normalise = transforms.Normalize(imagenet.mean, imagenet.std)
        self.network = models.resnet18(weights=weights if pretrained else None)
        self.network.fc = nn.Linear(self.network.fc.in_features, outputs)

    def forward(self, images: Tensor) -> Tensor:
        images = images if images.is_floating_point() else images / 255
        return self.network(self.normalise(images.expand(-1, 3, -1, -1)))
