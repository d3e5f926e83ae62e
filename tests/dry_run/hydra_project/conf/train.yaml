defaults: [model: regressor, callbacks: default, _self_]

monitor: val/mae
trainer:
  _target_: pytorch_lightning.Trainer
  accelerator: cpu
  max_epochs: 1000000
  default_root_dir: ${hydra:runtime.output_dir}
  logger:
    _target_: pytorch_lightning.loggers.CSVLogger
    save_dir: ${hydra:runtime.cwd}/logs
hydra:
  job:
    chdir: true
