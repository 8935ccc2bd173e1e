# @package _global_
# Clustering by causal model, beside k-means, an RBF kernel and a Gaussian mixture.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.clustering.run
  seed: ${seed}
  trials: 40
