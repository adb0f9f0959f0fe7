seed_everything: 0
model:
  class_path: lightning_tasks.GoTask
  init_args:
    kind: b1c6nbt-fbrng
    architecture:
      bnorm_running_avg_momentum: 0.02
    init_from: null
    init_weights: auto
    init_counters: false
    soft_policy_weight_scale: 8.0
    disable_optimistic_policy: false
    meta_kata_only_soft_policy: false
    value_loss_scale: 0.6
    td_value_loss_scales:
    - 0.6
    - 0.6
    - 0.6
    seki_loss_scale: 1.0
    variance_time_loss_scale: 1.0
    scoring_loss_scale: 0.5
    q_score_weighting: visits
    main_loss_scale: null
    intermediate_loss_scale: null
    gnorm_clip_scale: 1.0
    gradient_stats: false
    train_metrics_decay: 0.98
data:
  class_path: lightning_tasks.datamodules.GoDataModule
  init_args:
    path: null
    val_path: null
    test_path: null
    batch_size: 8
    val_fraction: 0.1
    val_max_rows: 20
    samples_per_epoch: null
    shuffle: true
    shuffle_rows: 50000
    random_symmetry: true
    history_masking: true
    augment_validation: false
    pos_len: null
    num_workers: 0
    seed: null
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 7
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 2
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
  model_registry: null
staged_lr:
  phases: null
  unit: sample
  scale: 48.0
  warmup: 40.0
  group_factors: null
  refresh_every_n_batches: 1
  refresh_until_samples: null
adaptive_weight_decay:
  groups: null
  baselines: null
  strength: 2.0
  sensitivity: 1.5
  lr_exponent: 0.0
  refresh_every_n_batches: 2
  refresh_until_samples: null
  average_over_batches: 3
brenorm:
  target_rmax: 2.0
  target_dmax: 1.0
  adjustment_samples: 100.0
  momentum: 0.05
  refresh_every_n_batches: 2
lookahead:
  k: 3
  alpha: 0.5
  scale_lr: true
  reset_at_epoch_end: true
  measure_slow_only: false
  validate: true
swa:
  period_samples: 20
  scale: 8.0
  start_step: 0
  average_buffers: false
  validate: false
ema:
  decay: 0.9
  every_n_steps: 1
  start_step: 0
  average_buffers: true
  validate: true
checkpoint:
  every_minutes: 5.0
  every_n_steps: null
  monitor: val/loss
  mode: min
  keep_earlier: 0
  longterm_every_hours: 12.0
  longterm_every_n_steps: null
time_limit: null
ckpt_path: null
