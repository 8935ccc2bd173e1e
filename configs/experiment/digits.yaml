# @package _global_
defaults:
  - override /model: convnet

data:
  _target_: circe_torch.experiments.data.digits.coloured_digits
  source: sklearn # or mnist, fashion_mnist
  agreement: 0.95
  part: t10k # or train, for the 60,000 images of (Fashion-)MNIST

trainer:
  max_steps: 1000
