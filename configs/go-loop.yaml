# The network and recipe of `go loop`, for half an hour or more on two cores. The loop gives the data and the end.
seed_everything: 0

model:
  class_path: GoTask
  init_args:
    # With one batch norm, at the trunk's end, a CPU trains it a fifth faster than with one in each layer.
    kind: b4c32-fson
    # KataGo's 0.001 suits runs of millions of steps; here the statistics must keep up from the start.
    architecture:
      bnorm_running_avg_momentum: 0.02
    optimizer: muon
    adaptive_lr_factor: 7
    muon_adam_lr_factor: 2.5
    # A search of few visits says little about the moves that it passed over, and a few thousand results are too few
    # for the value. So the weight goes from the soft policies to the values of the searches that follow.
    soft_policy_weight_scale: 1.5
    td_value_loss_scales: [1.2, 1.2, 1.2]
    train_metrics_decay: 0.98

data:
  class_path: GoDataModule
  init_args:
    batch_size: 128
    val_fraction: 0.1  # of the games, when there is no val_path and no val/ folder

trainer:
  devices: 1
  max_steps: 1800
  log_every_n_steps: 50
  num_sanity_val_steps: 0

staged_lr:
  unit: sample
  scale:  # times KataGo's learning rate
    - {end: 300_000, factor: [32, 16]}
    - {end: 1_000_000, factor: [16, 6]}
    - {end: 3_000_000, factor: [6, 3]}
    - {factor: 3}
  warmup: 2000

adaptive_weight_decay:
  refresh_every_n_batches: 50
  average_over_batches: 100

lookahead:
  k: 6
  alpha: 0.5
  scale_lr: true
  reset_at_epoch_end: true

swa:
  period_samples: 512
  scale: 8
  validate: true  # val/ is the average and val_live/ the live weights

# The rates and weights above suit a network that knows nothing, and would undo what a trained one has learned.
when_given:
  model.init_from:
    staged_lr.scale: 1
    model.soft_policy_weight_scale: 8
    model.td_value_loss_scales: [0.6, 0.6, 0.6]
