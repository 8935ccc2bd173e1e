# @package _global_
# Clustering by causal model, beside k-means and an RBF kernel.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.clustering.run
  seed: ${seed}
  trials: 100
