# @package _global_
goal: fairness

data:
  _target_: circe_torch.experiments.data.table.table
  path: ??? # a CSV or Parquet file
  target: ???
  nuisance: ??? # a column, or [several,columns]
  groups: null # a column that names each row's person or place, where these repeat
  embeddings: null # an .npy file with a row of further inputs for each row
  drop: [] # columns that must not be inputs
  labels: [] # columns of numbers that stand for categories
  drop_missing: false # leave out rows that lack the target or the nuisance
  sheet: null # of a spreadsheet
  decimal: null
  encoding: utf-8
  kind: null # regression or classification; null decides from the target

trainer:
  max_steps: 1000
