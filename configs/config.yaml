defaults:
  - _self_
  - job: train
  - experiment: sprites

experiment: ${hydra:runtime.choices.experiment}
seed: 0

wandb:
  mode: ${oc.env:WANDB_MODE,offline} # offline, online or disabled
  project: circe-torch
  entity: null

hydra:
  job:
    name: circe-run
  # Run a command again with the same folder to resume it.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  callbacks:
    sweep:
      _target_: circe_torch.experiments.run.SweepWatcher
  help:
    header: |
      Train a model that ignores a nuisance and audit it, or run a study of the tests.

        circe-run experiment=adult method=circe seed=1
        circe-run experiment=table data.path=loans.csv data.target=repaid data.nuisance=[sex,age]
        circe-run -m experiment=tabular method=erm,circe,oracle seed=0,1,2
