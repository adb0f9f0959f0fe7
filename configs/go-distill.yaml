# A small network learns all outputs of a strong one, in ten minutes on a CPU.
#
# Add --model.teacher NET.bin.gz. The teacher makes its own 9x9 positions, unless you add --data.path GAMES_OR_ROWS.
seed_everything: 0

model:
  class_path: GoTask
  init_args:
    kind: b4c32-bng-rvgl
    # KataGo's 0.001 suits runs of millions of steps; here the statistics must keep up from the start.
    architecture:
      bnorm_running_avg_momentum: 0.02
    targets: teacher
    optimizer: normuon
    adaptive_lr_factor: 12
    muon_adam_lr_factor: 2.5
    train_metrics_decay: 0.98

data:
  class_path: GoDataModule
  init_args:
    positions: 130_000  # --length scales them with the run
    batch_size: 128
    val_fraction: 0.02
    val_max_rows: 4000
    samples_per_epoch: 128_000  # between validations
    shuffle_rows: 200_000

trainer:
  devices: 1
  max_steps: 10_000
  log_every_n_steps: 100
  num_sanity_val_steps: 0

staged_lr:
  unit: step
  scale:  # times KataGo's learning rate. --length moves the ends with the run
    - {end: 10_000, factor: [16, 0.2]}
    - {factor: 0.2}
  warmup: 30

when_given:
  data.path:
    data.positions: null
    data.shuffle_rows: 50_000
  # The rates above suit a network that knows nothing, and would undo what a trained one has learned.
  model.init_from:
    model.adaptive_lr_factor: 1
    model.muon_adam_lr_factor: 1

search:  # what `tune` tries
  model.adaptive_lr_factor: 1..30:log
  model.head_lr_factor: 0.1..2:log
