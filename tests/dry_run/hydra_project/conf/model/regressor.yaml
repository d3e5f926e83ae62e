_target_: project.model.Regressor
optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.01}
metrics:
  mae: {_target_: torch.nn.L1Loss}
  mse: {_target_: torch.nn.MSELoss}
