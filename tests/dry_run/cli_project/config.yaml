seed_everything: 0
model:
  name: err
optimizer:
  class_path: torch.optim.SGD
lr_scheduler:
  class_path: lightning.pytorch.cli.ReduceLROnPlateau
  init_args:
    monitor: val_err
trainer:
  accelerator: cpu
  max_epochs: 1000000
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: logs
  callbacks:
    - class_path: EarlyStopping
      init_args:
        monitor: val_err
