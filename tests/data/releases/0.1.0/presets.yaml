go.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.GoTask
    init_args:
      kind: b2c16-fbrng
      architecture: {bnorm_running_avg_momentum: 0.02}
      init_from: null
      init_weights: auto
      init_counters: false
      soft_policy_weight_scale: 8.0
      disable_optimistic_policy: false
      meta_kata_only_soft_policy: false
      value_loss_scale: 0.6
      td_value_loss_scales: [0.6, 0.6, 0.6]
      seki_loss_scale: 1.0
      variance_time_loss_scale: 1.0
      scoring_loss_scale: 0.5
      q_score_weighting: visits
      main_loss_scale: null
      intermediate_loss_scale: null
      gnorm_clip_scale: 1.0
      gradient_stats: false
      train_metrics_decay: 0.98
      optimizer: muon
      adaptive_lr_factor: 7.0
      muon_adam_lr_factor: 2.5
      compile: false
  data:
    class_path: lightning_tasks.datamodules.GoDataModule
    init_args: {path: null, val_path: null, test_path: null, batch_size: 128, val_fraction: 0.1, val_max_rows: null, samples_per_epoch: null,
      shuffle: true, shuffle_rows: 50000, random_symmetry: true, history_masking: true, augment_validation: false, pos_len: null,
      num_workers: 0, seed: null, live: false, sub_epochs: 1, bucket_per_new_row: null, bucket_size: null, stop_when_bucket_limited: false,
      max_samples_since_reload: null, no_repeat_files: false, quit_if_no_data: false, max_training_samples: null, randomize_val: false,
      sleep_seconds_per_epoch: 0.0, poll_seconds: 5.0, val_batch_size: null}
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: 1800, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: 50, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr:
    phases: null
    unit: sample
    scale:
    - {end: 20000, factor: 48}
    - end: 230000
      factor: [48, 2]
    - {factor: 2}
    warmup: 2000.0
    group_factors: null
    refresh_every_n_batches: 1
    refresh_until_samples: null
    reference_batch_size: null
  adaptive_weight_decay: {groups: null, baselines: null, strength: 2.0, sensitivity: 1.5, lr_exponent: 0.0, refresh_every_n_batches: 50,
    refresh_until_samples: null, average_over_batches: 100}
  brenorm: {target_rmax: 2.0, target_dmax: 1.0, adjustment_samples: 100000.0, momentum: 0.05, refresh_every_n_batches: 10}
  lookahead: {k: 6, alpha: 0.5, scale_lr: true, reset_at_epoch_end: true, measure_slow_only: false, validate: true}
  swa: {period_samples: 768, scale: 8.0, start_step: 0, average_buffers: false, validate: true}
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages: null
  time_limit: null
  ckpt_path: null
go-b18c384nbt.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.GoTask
    init_args:
      kind: b18c384nbt-fson-mish-rvgl-bnh
      architecture: null
      init_from: null
      init_weights: auto
      init_counters: false
      soft_policy_weight_scale: 8.0
      disable_optimistic_policy: false
      meta_kata_only_soft_policy: false
      value_loss_scale: 0.6
      td_value_loss_scales: [0.6, 0.6, 0.6]
      seki_loss_scale: 1.0
      variance_time_loss_scale: 1.0
      scoring_loss_scale: 0.5
      q_score_weighting: visits
      main_loss_scale: null
      intermediate_loss_scale: null
      gnorm_clip_scale: 1.0
      gradient_stats: false
      train_metrics_decay: 0.999
      optimizer: sgd
      adaptive_lr_factor: 1.0
      muon_adam_lr_factor: 1.0
      compile: false
  data:
    class_path: lightning_tasks.datamodules.GoDataModule
    init_args: {path: null, val_path: null, test_path: null, batch_size: 256, val_fraction: 0.01, val_max_rows: 30000, samples_per_epoch: 1000000,
      shuffle: true, shuffle_rows: 100000, random_symmetry: true, history_masking: true, augment_validation: false, pos_len: null,
      num_workers: 2, seed: null, live: false, sub_epochs: 1, bucket_per_new_row: null, bucket_size: null, stop_when_bucket_limited: false,
      max_samples_since_reload: null, no_repeat_files: false, quit_if_no_data: false, max_training_samples: null, randomize_val: false,
      sleep_seconds_per_epoch: 0.0, poll_seconds: 5.0, val_batch_size: null}
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: 16-mixed, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: 650, min_epochs: null, max_steps: -1, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: 50, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr:
    phases: null
    unit: sample
    scale:
    - {end: 200000000.0, factor: 8}
    - {end: 400000000.0, factor: 4}
    - {end: 500000000.0, factor: 2}
    - {end: 550000000.0, factor: 1}
    - {end: 600000000.0, factor: 0.5}
    - {factor: 0.25}
    warmup:
    - {end: 1000000.0, factor: 0.2}
    - {end: 2000000.0, factor: 0.3333333333333333}
    - {end: 4000000.0, factor: 0.5}
    - {end: 6000000.0, factor: 0.7142857142857143}
    - {factor: 1}
    group_factors: null
    refresh_every_n_batches: 50
    refresh_until_samples: 50000000
    reference_batch_size: null
  adaptive_weight_decay: {groups: null, baselines: null, strength: 2.0, sensitivity: 1.5, lr_exponent: 0.0, refresh_every_n_batches: 50,
    refresh_until_samples: 50000000, average_over_batches: 100}
  brenorm: null
  lookahead: {k: 6, alpha: 0.5, scale_lr: true, reset_at_epoch_end: true, measure_slow_only: false, validate: true}
  swa: {period_samples: 500000, scale: 8.0, start_step: 0, average_buffers: false, validate: false}
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages: null
  time_limit: null
  ckpt_path: null
go-sgd.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.GoTask
    init_args:
      kind: b2c16-fbrng
      architecture: {bnorm_running_avg_momentum: 0.02}
      init_from: null
      init_weights: auto
      init_counters: false
      soft_policy_weight_scale: 8.0
      disable_optimistic_policy: false
      meta_kata_only_soft_policy: false
      value_loss_scale: 0.6
      td_value_loss_scales: [0.6, 0.6, 0.6]
      seki_loss_scale: 1.0
      variance_time_loss_scale: 1.0
      scoring_loss_scale: 0.5
      q_score_weighting: visits
      main_loss_scale: null
      intermediate_loss_scale: null
      gnorm_clip_scale: 1.0
      gradient_stats: false
      train_metrics_decay: 0.98
      optimizer: sgd
      adaptive_lr_factor: 1.0
      muon_adam_lr_factor: 1.0
      compile: false
  data:
    class_path: lightning_tasks.datamodules.GoDataModule
    init_args: {path: null, val_path: null, test_path: null, batch_size: 64, val_fraction: 0.1, val_max_rows: null, samples_per_epoch: null,
      shuffle: true, shuffle_rows: 50000, random_symmetry: true, history_masking: true, augment_validation: false, pos_len: null,
      num_workers: 0, seed: null, live: false, sub_epochs: 1, bucket_per_new_row: null, bucket_size: null, stop_when_bucket_limited: false,
      max_samples_since_reload: null, no_repeat_files: false, quit_if_no_data: false, max_training_samples: null, randomize_val: false,
      sleep_seconds_per_epoch: 0.0, poll_seconds: 5.0, val_batch_size: null}
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: 2200, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: 50, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: {phases: null, unit: sample, scale: 48.0, warmup: 6400.0, group_factors: null, refresh_every_n_batches: 1, refresh_until_samples: null,
    reference_batch_size: null}
  adaptive_weight_decay: {groups: null, baselines: null, strength: 2.0, sensitivity: 1.5, lr_exponent: 0.0, refresh_every_n_batches: 50,
    refresh_until_samples: null, average_over_batches: 100}
  brenorm: {target_rmax: 2.0, target_dmax: 1.0, adjustment_samples: 100000.0, momentum: 0.05, refresh_every_n_batches: 10}
  lookahead: {k: 6, alpha: 0.5, scale_lr: true, reset_at_epoch_end: true, measure_slow_only: false, validate: true}
  swa: {period_samples: 1000, scale: 8.0, start_step: 0, average_buffers: false, validate: true}
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages: null
  time_limit: null
  ckpt_path: null
handwriting.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.HandwritingTask
    init_args: {num_layers: 2, width: 64, text_width: null, num_heads: 4, max_length: 1000, max_text_length: 16, rotary: true,
      init_from: null, init_weights: auto, init_optimizer: false, init_schedule: false, optimizer: muon, lr: 0.01, weight_decay: 0.01,
      lr_decay: 0.333, lr_decay_every_n_steps: 33000, loss_on_padding: false, sample_pictures: 6, alphabet: null, start_heights: null,
      words_per_example: null, longest_word: null, schedule: null, compile: false}
  data:
    class_path: lightning_tasks.datamodules.HandwritingDataModule
    init_args:
      path: null
      val_path: null
      test_path: null
      batch_size: 16
      val_batch_size: 32
      num_words: 1
      train_size: 4000
      val_size: null
      val_fraction: 0.05
      scale: null
      augment: null
      shear: [-0.22, -0.18]
      stretch: [0.9, 1.1]
      downsample_mean: 0.65
      downsample_width: 0.1
      drop_probability: 0.05
      num_workers: null
      seed: null
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: -1, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: 50, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: 1.0, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages:
  - {name: steady, epochs: 2, lr: 0.006}
  - name: settle
    epochs: 4
    lr: [0.006, 0]
  time_limit: null
  ckpt_path: null
handwriting-laptop.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.HandwritingTask
    init_args: {num_layers: 3, width: 64, text_width: null, num_heads: 4, max_length: 1000, max_text_length: 20, rotary: true,
      init_from: null, init_weights: auto, init_optimizer: false, init_schedule: false, optimizer: muon, lr: 0.01, weight_decay: 0.05,
      lr_decay: 0.333, lr_decay_every_n_steps: 33000, loss_on_padding: false, sample_pictures: 6, alphabet: null, start_heights: null,
      words_per_example: null, longest_word: null, schedule: null, compile: false}
  data:
    class_path: lightning_tasks.datamodules.HandwritingDataModule
    init_args:
      path: null
      val_path: null
      test_path: null
      batch_size: 16
      val_batch_size: 32
      num_words: 1
      train_size: 16000
      val_size: null
      val_fraction: 0.05
      scale: null
      augment: null
      shear: [-0.22, -0.18]
      stretch: [0.9, 1.1]
      downsample_mean: 0.65
      downsample_width: 0.1
      drop_probability: 0.05
      num_workers: null
      seed: null
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: -1, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: 100, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: 1.0, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages:
  - {name: steady, epochs: 2, lr: 0.006}
  - name: settle
    epochs: 4
    lr: [0.006, 0]
  time_limit: null
  ckpt_path: null
handwriting-paper.yaml:
  seed_everything: 1337
  model:
    class_path: lightning_tasks.HandwritingTask
    init_args: {num_layers: 5, width: 64, text_width: null, num_heads: 4, max_length: 1050, max_text_length: 50, rotary: false,
      init_from: null, init_weights: auto, init_optimizer: false, init_schedule: false, optimizer: adamw, lr: 0.01, weight_decay: 0.0001,
      lr_decay: 0.5, lr_decay_every_n_steps: 20000, loss_on_padding: false, sample_pictures: 6, alphabet: null, start_heights: null,
      words_per_example: null, longest_word: null, schedule: null, compile: false}
  data:
    class_path: lightning_tasks.datamodules.HandwritingDataModule
    init_args:
      path: null
      val_path: null
      test_path: null
      batch_size: 32
      val_batch_size: 32
      num_words: 4
      train_size: 497000
      val_size: 3000
      val_fraction: 0.05
      scale: null
      augment: null
      shear: [-0.22, -0.18]
      stretch: [0.9, 1.1]
      downsample_mean: 0.65
      downsample_width: 0.1
      drop_probability: 0.05
      num_workers: null
      seed: null
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: 125000, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: 2500,
    check_val_every_n_epoch: null, num_sanity_val_steps: 0, log_every_n_steps: 100, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages: null
  time_limit: null
  ckpt_path: null
lorenz.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.LorenzTask
    init_args:
      name: bilinear
      network_args: {substeps: 2}
      network: null
      init_from: null
      init_weights: auto
      init_optimizer: false
      init_schedule: false
      lr: 0.001
      clamp: 0.01
      gradient_clip: 0.01
      batch_statistics: null
      dropout: null
      mean: null
      std: null
      sites: null
      system: null
      schedule: null
      compile: false
  data:
    class_path: lightning_tasks.datamodules.LorenzDataModule
    init_args: {path: null, val_path: null, test_path: null, batch_size: 250, val_batch_size: 2000, rollout: 10, val_fraction: 0.1,
      standardize: false, time_column: null, shuffle: true, members: 100, val_members: 100, snapshots: 21, sites: 40, forcing: 8.0,
      time_step: 0.01, snapshot_steps: 5, spinup: 100, perturbation: 0.1, ensemble_seed: 0, val_seed: null, seed: null, num_workers: 0}
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: -1, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 10, num_sanity_val_steps: 0, log_every_n_steps: 50, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages:
  - name: one_step
    epochs: 200
    lr: [0.1, 0]
    mode: cos
    data: {rollout: 1}
    model: {gradient_clip: null}
  - name: rollout
    epochs: 20
    lr: [1.0e-05, 0]
    mode: cos
    data: {rollout: 10}
    model: {}
    fresh_optimizer: true
    fresh_best: true
  time_limit: null
  ckpt_path: null
lorenz-paper.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.LorenzTask
    init_args: {name: unet, network_args: null, network: null, init_from: null, init_weights: auto, init_optimizer: false,
      init_schedule: false, lr: 0.001, clamp: 0.01, gradient_clip: 0.01, batch_statistics: null, dropout: null, mean: null,
      std: null, sites: null, system: null, schedule: null, compile: false}
  data:
    class_path: lightning_tasks.datamodules.LorenzDataModule
    init_args: {path: null, val_path: null, test_path: null, batch_size: 250, val_batch_size: 2000, rollout: 10, val_fraction: 0.1,
      standardize: false, time_column: null, shuffle: true, members: 100, val_members: 100, snapshots: 21, sites: 40, forcing: 8.0,
      time_step: 0.01, snapshot_steps: 5, spinup: 100, perturbation: 0.1, ensemble_seed: 0, val_seed: null, seed: null, num_workers: 0}
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: -1, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 10, num_sanity_val_steps: 0, log_every_n_steps: 50, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: {phases: null, unit: epoch, scale: 1.0, warmup: null, group_factors: null, refresh_every_n_batches: 1, refresh_until_samples: null,
    reference_batch_size: 1000}
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages:
  - name: one_step
    epochs: 50000
    lr: 0.01
    mode: step
    gamma: 0.9
    every: 1000
    data: {rollout: 1, batch_size: 250}
    model: {batch_statistics: true, gradient_clip: null}
    stop: {block_epochs: 1000, stale_blocks: 10}
  - name: rollout
    epochs: 50000
    lr: 0.001
    mode: step
    gamma: 0.9
    every: 1000
    data: {rollout: 10, batch_size: 1100}
    model: {batch_statistics: false}
    stop: {block_epochs: 500, stale_blocks: 20, worse_by_factor: 1.5, worse_from_epoch: 10500}
    from_best: true
    fresh_optimizer: true
    fresh_best: true
  time_limit: null
  ckpt_path: null
lorenz-unet.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.LorenzTask
    init_args: {name: unet, network_args: null, network: null, init_from: null, init_weights: auto, init_optimizer: false,
      init_schedule: false, lr: 0.001, clamp: 0.01, gradient_clip: 0.01, batch_statistics: null, dropout: null, mean: null,
      std: null, sites: null, system: null, schedule: null, compile: false}
  data:
    class_path: lightning_tasks.datamodules.LorenzDataModule
    init_args: {path: null, val_path: null, test_path: null, batch_size: 100, val_batch_size: 2000, rollout: 10, val_fraction: 0.1,
      standardize: false, time_column: null, shuffle: true, members: 100, val_members: 100, snapshots: 21, sites: 40, forcing: 8.0,
      time_step: 0.01, snapshot_steps: 5, spinup: 100, perturbation: 0.1, ensemble_seed: 0, val_seed: null, seed: null, num_workers: 0}
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: -1, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 10, num_sanity_val_steps: 0, log_every_n_steps: 50, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages:
  - name: one_step
    epochs: 200
    lr: [0.01, 0]
    mode: cos
    data: {rollout: 1}
    model: {batch_statistics: true, gradient_clip: null}
  - name: rollout
    epochs: 30
    lr: [0.0002, 0]
    mode: cos
    data: {rollout: 10}
    model: {batch_statistics: false}
    fresh_optimizer: true
    fresh_best: true
  time_limit: null
  ckpt_path: null
memory.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.MemoryTask
    init_args:
      language_model: demo
      dtype: auto
      rope_theta: null
      max_positions: null
      interval: 32
      cache_size: 16
      selection: top_k
      threshold_shift: null
      temperature: null
      window: 32
      hop: 16
      ema: 0.99
      learned_ema: false
      recency_features: 8
      recency_from: 0
      scorer: bam
      bam_width: 32
      bam_heads: 1
      bam_bias: true
      bam_mask: backward
      bam_multiplies: true
      mlp_depth: null
      mlp_width: null
      mlp_bias: true
      mlp_activation: relu
      mlp_residual_first: true
      mlp_residual: true
      sharing: shared
      shared_parts: []
      population: 16
      population_slices: 1
      sigma: 0.065
      elite_ratio: 0.5
      cma_rates: null
      decompose_every: null
      clip: null
      init_range: null
      measure: metric
      normalize: true
      evaluate: mean
      statistics_from: solution
      statistics_freeze_after: 1
      statistics_every: 10
      statistics_merge: mean
      sparsity_weight: 0.0
      sparsity_per_head: false
      sparsity_target: null
      l2_weight: 0.0
      l2_target: null
      adapt_every: 1
      adapt_optimizer: adam
      adapt_lr: 0.05
      adapt_logarithm: true
      candidates: null
      candidate_temperature: 1.0
      patience: null
      cache_details: false
      cache_details_per_task: false
      chunk_size: 128
      batch_tokens: 32768
      init_from: null
      init_weights: auto
      inherited: null
  data:
    class_path: lightning_tasks.datamodules.MemoryDataModule
    init_args: {path: null, val_path: null, test_path: null, tasks: null, val_tasks: null, generated: demo, context_words: null,
      batch_size: 16, tasks_per_generation: null, generations_per_epoch: 10, val_size: 512, val_batch_size: 256, val_fraction: 0.25,
      train_eval_size: null, templates_path: null, chat_template: false, max_tokens: null, metrics: null, new_tokens: null,
      reference_path: null, seed: null, num_workers: 0}
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: 100, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: null, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 1, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages: null
  time_limit: null
  ckpt_path: null
memory-llama3-stage1.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.MemoryTask
    init_args:
      language_model: meta-llama/Meta-Llama-3-8B
      dtype: bfloat16
      rope_theta: 3609793.0
      max_positions: 32768
      interval: 512
      cache_size: null
      selection: threshold
      threshold_shift: null
      temperature: null
      window: 32
      hop: 16
      ema: 0.99
      learned_ema: false
      recency_features: 8
      recency_from: 0
      scorer: bam
      bam_width: 32
      bam_heads: 1
      bam_bias: true
      bam_mask: backward
      bam_multiplies: true
      mlp_depth: null
      mlp_width: null
      mlp_bias: true
      mlp_activation: relu
      mlp_residual_first: true
      mlp_residual: true
      sharing: shared
      shared_parts: []
      population: 32
      population_slices: 1
      sigma: 0.065
      elite_ratio: 0.5
      cma_rates: null
      decompose_every: null
      clip: null
      init_range: null
      measure: metric
      normalize: true
      evaluate: mean
      statistics_from: solution
      statistics_freeze_after: 1
      statistics_every: 10
      statistics_merge: mean
      sparsity_weight: 0.0
      sparsity_per_head: false
      sparsity_target: null
      l2_weight: 0.0
      l2_target: null
      adapt_every: 1
      adapt_optimizer: adam
      adapt_lr: 0.05
      adapt_logarithm: true
      candidates: null
      candidate_temperature: 1.0
      patience: null
      cache_details: true
      cache_details_per_task: false
      chunk_size: 128
      batch_tokens: 32768
      init_from: null
      init_weights: auto
      inherited: null
  data:
    class_path: lightning_tasks.datamodules.MemoryDataModule
    init_args:
      path: ./LongBench
      val_path: null
      test_path: null
      tasks: [passage_retrieval_en]
      val_tasks: null
      generated: demo
      context_words: null
      batch_size: 64
      tasks_per_generation: null
      generations_per_epoch: 10
      val_size: null
      val_batch_size: 1
      val_fraction: 0.25
      train_eval_size: null
      templates_path: null
      chat_template: false
      max_tokens: null
      metrics: null
      new_tokens: null
      reference_path: null
      seed: null
      num_workers: 0
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: 1000, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: null, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: 1, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages: null
  time_limit: null
  ckpt_path: null
memory-llama3-stage2.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.MemoryTask
    init_args:
      language_model: meta-llama/Meta-Llama-3-8B
      dtype: bfloat16
      rope_theta: 3609793.0
      max_positions: 32768
      interval: 512
      cache_size: null
      selection: threshold
      threshold_shift: null
      temperature: null
      window: 32
      hop: 16
      ema: 0.99
      learned_ema: false
      recency_features: 8
      recency_from: 0
      scorer: bam
      bam_width: 32
      bam_heads: 1
      bam_bias: true
      bam_mask: backward
      bam_multiplies: true
      mlp_depth: null
      mlp_width: null
      mlp_bias: true
      mlp_activation: relu
      mlp_residual_first: true
      mlp_residual: true
      sharing: shared
      shared_parts: []
      population: 32
      population_slices: 1
      sigma: 0.065
      elite_ratio: 0.5
      cma_rates: null
      decompose_every: null
      clip: null
      init_range: null
      measure: metric
      normalize: true
      evaluate: mean
      statistics_from: solution
      statistics_freeze_after: 1
      statistics_every: 10
      statistics_merge: mean
      sparsity_weight: 0.0
      sparsity_per_head: false
      sparsity_target: null
      l2_weight: 0.0
      l2_target: null
      adapt_every: 1
      adapt_optimizer: adam
      adapt_lr: 0.05
      adapt_logarithm: true
      candidates: null
      candidate_temperature: 1.0
      patience: null
      cache_details: true
      cache_details_per_task: false
      chunk_size: 128
      batch_tokens: 32768
      init_from: ./runs/memory-llama3-stage1
      init_weights: auto
      inherited: null
  data:
    class_path: lightning_tasks.datamodules.MemoryDataModule
    init_args:
      path: ./LongBench
      val_path: null
      test_path: null
      tasks: [passage_retrieval_en, dureader]
      val_tasks: null
      generated: demo
      context_words: null
      batch_size: 64
      tasks_per_generation: null
      generations_per_epoch: 10
      val_size: null
      val_batch_size: 1
      val_fraction: 0.25
      train_eval_size: null
      templates_path: null
      chat_template: false
      max_tokens: null
      metrics: null
      new_tokens: null
      reference_path: null
      seed: null
      num_workers: 0
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: 1000, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: null, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: 1, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages: null
  time_limit: null
  ckpt_path: null
memory-llama3-stage3.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.MemoryTask
    init_args:
      language_model: meta-llama/Meta-Llama-3-8B
      dtype: bfloat16
      rope_theta: 3609793.0
      max_positions: 32768
      interval: 512
      cache_size: null
      selection: threshold
      threshold_shift: null
      temperature: null
      window: 32
      hop: 16
      ema: 0.99
      learned_ema: false
      recency_features: 8
      recency_from: 0
      scorer: bam
      bam_width: 32
      bam_heads: 1
      bam_bias: true
      bam_mask: backward
      bam_multiplies: true
      mlp_depth: null
      mlp_width: null
      mlp_bias: true
      mlp_activation: relu
      mlp_residual_first: true
      mlp_residual: true
      sharing: shared
      shared_parts: []
      population: 32
      population_slices: 1
      sigma: 0.065
      elite_ratio: 0.5
      cma_rates: null
      decompose_every: null
      clip: null
      init_range: null
      measure: metric
      normalize: true
      evaluate: mean
      statistics_from: solution
      statistics_freeze_after: 1
      statistics_every: 10
      statistics_merge: mean
      sparsity_weight: 0.0
      sparsity_per_head: false
      sparsity_target: null
      l2_weight: 0.0
      l2_target: null
      adapt_every: 1
      adapt_optimizer: adam
      adapt_lr: 0.05
      adapt_logarithm: true
      candidates: null
      candidate_temperature: 1.0
      patience: null
      cache_details: true
      cache_details_per_task: false
      chunk_size: 128
      batch_tokens: 32768
      init_from: ./runs/memory-llama3-stage2
      init_weights: auto
      inherited: null
  data:
    class_path: lightning_tasks.datamodules.MemoryDataModule
    init_args:
      path: ./LongBench
      val_path: null
      test_path: null
      tasks: [passage_retrieval_en, dureader, narrativeqa]
      val_tasks: null
      generated: demo
      context_words: null
      batch_size: 64
      tasks_per_generation: null
      generations_per_epoch: 10
      val_size: null
      val_batch_size: 1
      val_fraction: 0.25
      train_eval_size: null
      templates_path: null
      chat_template: false
      max_tokens: null
      metrics: null
      new_tokens: null
      reference_path: null
      seed: null
      num_workers: 0
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: 1000, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: null, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: 1, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages: null
  time_limit: null
  ckpt_path: null
memory-smollm2.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.MemoryTask
    init_args:
      language_model: HuggingFaceTB/SmolLM2-135M-Instruct
      dtype: auto
      rope_theta: null
      max_positions: null
      interval: 32
      cache_size: 64
      selection: top_k
      threshold_shift: null
      temperature: null
      window: 32
      hop: 16
      ema: 0.99
      learned_ema: false
      recency_features: 8
      recency_from: 0
      scorer: bam
      bam_width: 32
      bam_heads: 1
      bam_bias: true
      bam_mask: backward
      bam_multiplies: true
      mlp_depth: null
      mlp_width: null
      mlp_bias: true
      mlp_activation: relu
      mlp_residual_first: true
      mlp_residual: true
      sharing: shared
      shared_parts: []
      population: 16
      population_slices: 1
      sigma: 0.065
      elite_ratio: 0.5
      cma_rates: null
      decompose_every: null
      clip: null
      init_range: null
      measure: likelihood
      normalize: false
      evaluate: mean
      statistics_from: solution
      statistics_freeze_after: 1
      statistics_every: 10
      statistics_merge: mean
      sparsity_weight: 0.0
      sparsity_per_head: false
      sparsity_target: null
      l2_weight: 0.0
      l2_target: null
      adapt_every: 1
      adapt_optimizer: adam
      adapt_lr: 0.05
      adapt_logarithm: true
      candidates: null
      candidate_temperature: 1.0
      patience: null
      cache_details: false
      cache_details_per_task: false
      chunk_size: 128
      batch_tokens: 32768
      init_from: null
      init_weights: auto
      inherited: null
  data:
    class_path: lightning_tasks.datamodules.MemoryDataModule
    init_args: {path: null, val_path: null, test_path: null, tasks: null, val_tasks: null, generated: passkey, context_words: null,
      batch_size: 1, tasks_per_generation: null, generations_per_epoch: 20, val_size: 32, val_batch_size: 32, val_fraction: 0.25,
      train_eval_size: null, templates_path: null, chat_template: false, max_tokens: null, metrics: null, new_tokens: null,
      reference_path: null, seed: null, num_workers: 0}
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: 100, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: null, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 1, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: true}
  logger: null
  stages: null
  time_limit: null
  ckpt_path: null
vision.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.VisionTask
    init_args: {name: small32, pretrained: false, network_args: null, network: null, classes: null, num_classes: null, init_from: null,
      init_weights: auto, init_optimizer: false, mean: null, std: null, preprocessing: null, weight_standardization: false,
      init_gamma: null, bn_momentum: null, channels_last: true, freeze_backbone: false, backbone_lr_scale: 1.0, optimizer: sgd,
      lr: 0.1, momentum: 0.9, weight_decay: 0.0005, optimizer_args: null, filter_from_wd: null, criterion: cross_entropy,
      criterion_args: null, label_smoothing: 0.1, one_hot_targets: false, mixup_alpha: 0.0, cutmix_alpha: 0.0, mix_prob: 0.5,
      histograms: false, compile: false}
  data:
    class_path: lightning_tasks.datamodules.VisionDataModule
    init_args:
      path: null
      val_path: null
      test_path: null
      batch_size: 64
      val_batch_size: null
      val_fraction: null
      image_size: 28
      crop_fraction: null
      full_crop: true
      interpolation: null
      min_area: 1.0
      aspect_range: [0.75, 1.25]
      random_interpolation: false
      blur_prob: 0.0
      color_twist_prob: 0.0
      contrast_range: [0.7, 1.3]
      brightness_range: [0.7, 1.3]
      saturation_range: [0.7, 1.3]
      hue_degrees: 20.0
      gray_prob: 0.0
      re_prob: 0.0
      re_count: 3
      flip_prob: 0.5
      shuffle: true
      bad_files: error
      max_pixels: 120000000
      max_side: null
      cache_path: null
      use_tfrecords: false
      class_names: null
      num_classes: null
      num_workers: null
      seed: null
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: -1, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: 50, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/top1, mode: max, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: true}
  logger: null
  stages:
  - name: warmup
    epochs: 2
    lr: [0.001, 0.1]
    data: {image_size: 16}
  - name: small
    epochs: 3
    lr: [0.1, 0.07]
  - name: full
    epochs: 7
    lr: [0.07, 0]
    data: {image_size: 28}
  time_limit: null
  ckpt_path: null
vision-fashion-mnist.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.VisionTask
    init_args: {name: small32, pretrained: false, network_args: null, network: null, classes: null, num_classes: null, init_from: null,
      init_weights: auto, init_optimizer: false, mean: null, std: null, preprocessing: null, weight_standardization: false,
      init_gamma: null, bn_momentum: null, channels_last: true, freeze_backbone: false, backbone_lr_scale: 1.0, optimizer: sgd,
      lr: 0.1, momentum: 0.9, weight_decay: 0.0003, optimizer_args: null, filter_from_wd: null, criterion: cross_entropy,
      criterion_args: null, label_smoothing: 0.1, one_hot_targets: false, mixup_alpha: 0.0, cutmix_alpha: 0.0, mix_prob: 0.5,
      histograms: false, compile: false}
  data:
    class_path: lightning_tasks.datamodules.VisionDataModule
    init_args:
      path: /usr/share/datasets/fashion-mnist
      val_path: null
      test_path: null
      batch_size: 64
      val_batch_size: null
      val_fraction: 0.05
      image_size: 28
      crop_fraction: null
      full_crop: true
      interpolation: null
      min_area: 1.0
      aspect_range: [0.75, 1.25]
      random_interpolation: false
      blur_prob: 0.0
      color_twist_prob: 0.0
      contrast_range: [0.7, 1.3]
      brightness_range: [0.7, 1.3]
      saturation_range: [0.7, 1.3]
      hue_degrees: 20.0
      gray_prob: 0.0
      re_prob: 0.0
      re_count: 3
      flip_prob: 0.5
      shuffle: true
      bad_files: error
      max_pixels: 120000000
      max_side: null
      cache_path: null
      use_tfrecords: false
      class_names: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
      num_classes: null
      num_workers: null
      seed: null
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: -1, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: 50, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/top1, mode: max, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: true}
  logger: null
  stages:
  - name: warmup
    epochs: 1
    lr: [0.001, 0.08]
    data: {image_size: 16}
  - name: small
    epochs: 2
    lr: [0.08, 0.06]
  - name: medium
    epochs: 2
    lr: [0.06, 0.04]
    data: {image_size: 20}
  - name: full
    epochs: 4
    lr: [0.04, 0]
    data: {image_size: 28}
  time_limit: null
  ckpt_path: null
vision-finetune.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.VisionTask
    init_args:
      name: resnet18.a1_in1k
      pretrained: true
      network_args: null
      network: null
      classes: null
      num_classes: null
      init_from: null
      init_weights: auto
      init_optimizer: false
      mean: null
      std: null
      preprocessing: null
      weight_standardization: false
      init_gamma: null
      bn_momentum: null
      channels_last: true
      freeze_backbone: false
      backbone_lr_scale: 0.1
      optimizer: adamw
      lr: 0.1
      momentum: 0.0
      weight_decay: 0.01
      optimizer_args: null
      filter_from_wd: []
      criterion: cross_entropy
      criterion_args: null
      label_smoothing: 0.1
      one_hot_targets: false
      mixup_alpha: 0.0
      cutmix_alpha: 0.0
      mix_prob: 0.5
      histograms: false
      compile: false
  data:
    class_path: lightning_tasks.datamodules.VisionDataModule
    init_args:
      path: null
      val_path: null
      test_path: null
      batch_size: 16
      val_batch_size: null
      val_fraction: 0.2
      image_size: null
      crop_fraction: null
      full_crop: false
      interpolation: null
      min_area: 0.5
      aspect_range: [0.75, 1.25]
      random_interpolation: false
      blur_prob: 0.0
      color_twist_prob: 0.0
      contrast_range: [0.7, 1.3]
      brightness_range: [0.7, 1.3]
      saturation_range: [0.7, 1.3]
      hue_degrees: 20.0
      gray_prob: 0.0
      re_prob: 0.0
      re_count: 3
      flip_prob: 0.5
      shuffle: true
      bad_files: error
      max_pixels: 120000000
      max_side: 1024
      cache_path: null
      use_tfrecords: false
      class_names: null
      num_classes: null
      num_workers: null
      seed: null
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: null, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: -1, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: 10, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages:
  - name: head
    epochs: 2
    lr: 0.005
    model: {freeze_backbone: true}
  - name: all
    epochs: 5
    lr: [0.005, 0]
    mode: cos
    model: {freeze_backbone: false}
    fresh_optimizer: true
  time_limit: null
  ckpt_path: null
vision-imagenet-resnet50.yaml:
  seed_everything: 0
  model:
    class_path: lightning_tasks.VisionTask
    init_args:
      name: resnet50
      pretrained: false
      network_args: {zero_init_last: false}
      network: null
      classes: null
      num_classes: null
      init_from: null
      init_weights: auto
      init_optimizer: false
      mean: null
      std: null
      preprocessing: null
      weight_standardization: false
      init_gamma: 1.72
      bn_momentum: 0.1
      channels_last: true
      freeze_backbone: false
      backbone_lr_scale: 1.0
      optimizer: sgd
      lr: 0.1
      momentum: 0.9
      weight_decay: 3.0e-05
      optimizer_args: null
      filter_from_wd: null
      criterion: cross_entropy
      criterion_args: null
      label_smoothing: 0.1
      one_hot_targets: false
      mixup_alpha: 0.0
      cutmix_alpha: 0.0
      mix_prob: 0.5
      histograms: false
      compile: false
  data:
    class_path: lightning_tasks.datamodules.VisionDataModule
    init_args:
      path: null
      val_path: null
      test_path: null
      batch_size: 256
      val_batch_size: 250
      val_fraction: null
      image_size: 224
      crop_fraction: null
      full_crop: false
      interpolation: null
      min_area: 0.08
      aspect_range: [0.75, 1.25]
      random_interpolation: false
      blur_prob: 0.0
      color_twist_prob: 0.0
      contrast_range: [0.7, 1.3]
      brightness_range: [0.7, 1.3]
      saturation_range: [0.7, 1.3]
      hue_degrees: 20.0
      gray_prob: 0.0
      re_prob: 0.0
      re_count: 3
      flip_prob: 0.5
      shuffle: true
      bad_files: error
      max_pixels: 120000000
      max_side: null
      cache_path: null
      use_tfrecords: false
      class_names: null
      num_classes: 1000
      num_workers: 6
      seed: null
  trainer: {accelerator: auto, strategy: auto, devices: auto, num_nodes: 1, precision: 16-mixed, logger: null, callbacks: null,
    fast_dev_run: false, max_epochs: null, min_epochs: null, max_steps: -1, min_steps: null, max_time: null, limit_train_batches: null,
    limit_val_batches: null, limit_test_batches: null, limit_predict_batches: null, overfit_batches: 0.0, val_check_interval: null,
    check_val_every_n_epoch: 1, num_sanity_val_steps: 0, log_every_n_steps: 50, enable_checkpointing: null, enable_progress_bar: null,
    enable_model_summary: null, accumulate_grad_batches: 1, gradient_clip_val: null, gradient_clip_algorithm: null, deterministic: null,
    benchmark: null, inference_mode: true, use_distributed_sampler: true, profiler: null, detect_anomaly: false, barebones: false,
    plugins: null, sync_batchnorm: false, reload_dataloaders_every_n_epochs: 0, enable_autolog_hparams: true, model_registry: null}
  staged_lr: null
  adaptive_weight_decay: null
  brenorm: null
  lookahead: null
  swa: null
  ema: null
  checkpoint: {every_minutes: 5.0, every_n_steps: null, monitor: val/loss, mode: min, keep_earlier: 3, longterm_every_hours: 12.0,
    longterm_every_n_steps: null, later_on_tie: false}
  logger: null
  stages:
  - name: warmup
    start: 0
    end: 8
    lr: [0.001, 1.0]
  - name: decay
    start: 8
    end: 90
    lr: [1.0, 0]
    mode: cos
  time_limit: null
  ckpt_path: null
