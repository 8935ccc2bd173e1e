# @package _global_
# ROC AUC on independent and dependent triples of three protein networks.
defaults:
  - override /job: study

study:
  _target_: circe_torch.experiments.studies.sachs.run
  seed: ${seed}
  independent: 20 # triples for each graph
  per_edge: 1 # dependent triples
  tests: [ccit, split_kci, kci, causallearn_kci, causallearn_rcit, causallearn_fisherz]
