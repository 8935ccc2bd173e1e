# @package _global_
defaults:
  - _self_
  - /method: circe
  - /model: mlp
  - /trainer: cpu

goal: domain_shift # or fairness, which also measures the gaps between groups
batch_size: 256 # over all processes

data:
  seed: ${seed}

method:
  name: ${hydra:runtime.choices.method}
  penalty: null
  baseline: null
  weight: 0 # a number, or auto for AutoWeight
  tolerance: 0.0 # how much dependence AutoWeight may leave, as a correlation
  layer: null # the layer to penalise and audit; null is the output
  conditional: true # false asks for independence without conditioning on the target
  oracle: false

optimizer: # AdamW, with a cosine schedule
  learning_rate: 3e-3
  weight_decay: 0.01

audit:
  alpha: 0.05
