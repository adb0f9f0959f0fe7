# A trained network learns to play like your SGF games, and keeps its own judgement of positions.
#
# Add --model.init_from NET.bin.gz --data.path GAMES, and for one player's moves alone --data.player NAME.
seed_everything: 0

model:
  class_path: GoTask
  init_args:
    kind: null
    optimizer: adamw
    # A record has one move where self-play has a search's visits. Softened, it would be nearly uniform.
    soft_policy_weight_scale: 0
    # The engine mixes this policy into its search, and records cannot say which moves were optimistic.
    disable_optimistic_policy: true
    # Value, score, ownership and passing follow the starting network, not the games' few and noisy results.
    distillation_scale: 4
    value_loss_scale: 0
    detach_score_stdev: true
    train_metrics_decay: 0.98

data:
  class_path: GoDataModule
  init_args:
    batch_size: 64
    samples_per_epoch: 3200  # between validations
    val_max_rows: 2000
    shuffle_rows: 16_000  # a pool is converted whole, and the rest of the last one is not trained on

trainer:
  devices: 1
  max_steps: 800
  log_every_n_steps: 50
  num_sanity_val_steps: 0

staged_lr:
  unit: step
  scale:  # --length moves the end with the run
    - {end: 800, factor: [20, 1]}
    - {factor: 1}
  warmup: 30

checkpoint:
  monitor: val/p0loss

search:  # what `tune` tries
  staged_lr.scale: 1..200:log
  model.head_lr_factor: 0.1..4:log
