lightning_tasks.GoTask: [kind='b2c16', architecture=None, init_from=None, init_weights='auto', init_counters=False, soft_policy_weight_scale=8.0,
  disable_optimistic_policy=False, meta_kata_only_soft_policy=False, value_loss_scale=0.6, 'td_value_loss_scales=(0.6, 0.6,
    0.6)', seki_loss_scale=1.0, variance_time_loss_scale=1.0, scoring_loss_scale=0.5, q_score_weighting='visits', main_loss_scale=None,
  intermediate_loss_scale=None, gnorm_clip_scale=1.0, gradient_stats=False, train_metrics_decay=0.999, optimizer='sgd', adaptive_lr_factor=1.0,
  muon_adam_lr_factor=1.0, compile=False]
lightning_tasks.GoTask.after_optimizer_step: [self]
lightning_tasks.GoTask.check_data: [self, datamodule, stage]
lightning_tasks.GoTask.common_names: null
lightning_tasks.GoTask.configure_gradient_clipping: [self, optimizer, '*args', '**kwargs']
lightning_tasks.GoTask.configure_optimizers: [self]
lightning_tasks.GoTask.count_samples: [self, batch]
lightning_tasks.GoTask.describe: [self]
lightning_tasks.GoTask.draw_figures: [self, datamodule, folder]
lightning_tasks.GoTask.exportable: [self]
lightning_tasks.GoTask.fixed_settings: null
lightning_tasks.GoTask.forward: [self, planes, global_inputs, metadata=None]
lightning_tasks.GoTask.headline_metrics: null
lightning_tasks.GoTask.implied_settings: null
lightning_tasks.GoTask.neutral_settings: null
lightning_tasks.GoTask.on_load_checkpoint: [self, checkpoint]
lightning_tasks.GoTask.on_save_checkpoint: [self, checkpoint]
lightning_tasks.GoTask.on_test_epoch_end: [self]
lightning_tasks.GoTask.on_test_epoch_start: [self]
lightning_tasks.GoTask.on_train_batch_start: [self, batch, batch_idx]
lightning_tasks.GoTask.on_train_start: [self]
lightning_tasks.GoTask.on_validation_epoch_end: [self]
lightning_tasks.GoTask.on_validation_epoch_start: [self]
lightning_tasks.GoTask.predict_step: [self, batch, batch_idx=0]
lightning_tasks.GoTask.predictions_name: null
lightning_tasks.GoTask.settings_changed: [self]
lightning_tasks.GoTask.setup: [self, stage]
lightning_tasks.GoTask.staged_settings: null
lightning_tasks.GoTask.test_step: [self, batch, batch_idx]
lightning_tasks.GoTask.training_line: [self]
lightning_tasks.GoTask.training_step: [self, batch, batch_idx]
lightning_tasks.GoTask.useful_threads: null
lightning_tasks.GoTask.validation_step: [self, batch, batch_idx, dataloader_idx=0]
lightning_tasks.GoTask.writing_predictions: [path]
lightning_tasks.HandwritingTask: [num_layers=4, width=64, text_width=None, num_heads=4, max_length=1500, max_text_length=50,
  rotary=False, init_from=None, init_weights='auto', init_optimizer=False, init_schedule=False, optimizer='adamw', lr=0.01,
  weight_decay=0.0001, lr_decay=0.333, lr_decay_every_n_steps=33000, loss_on_padding=False, sample_pictures=6, alphabet=None,
  start_heights=None, words_per_example=None, longest_word=None, schedule=None, compile=False]
lightning_tasks.HandwritingTask.after_optimizer_step: [self]
lightning_tasks.HandwritingTask.alphabet: null
lightning_tasks.HandwritingTask.check_data: [self, datamodule, stage]
lightning_tasks.HandwritingTask.configure_optimizers: [self]
lightning_tasks.HandwritingTask.describe: [self]
lightning_tasks.HandwritingTask.draw_figures: [self, datamodule, folder]
lightning_tasks.HandwritingTask.exportable: [self]
lightning_tasks.HandwritingTask.fixed_settings: null
lightning_tasks.HandwritingTask.forward: [self, tokens, text_ids]
lightning_tasks.HandwritingTask.headline_metrics: null
lightning_tasks.HandwritingTask.neutral_settings: null
lightning_tasks.HandwritingTask.next_command: null
lightning_tasks.HandwritingTask.on_load_checkpoint: [self, checkpoint]
lightning_tasks.HandwritingTask.on_save_checkpoint: [self, checkpoint]
lightning_tasks.HandwritingTask.on_test_epoch_end: [self]
lightning_tasks.HandwritingTask.on_test_epoch_start: [self]
lightning_tasks.HandwritingTask.on_train_batch_start: [self, batch, batch_idx]
lightning_tasks.HandwritingTask.on_train_start: [self]
lightning_tasks.HandwritingTask.on_validation_epoch_end: [self]
lightning_tasks.HandwritingTask.on_validation_epoch_start: [self]
lightning_tasks.HandwritingTask.predict_step: [self, batch, batch_idx=0]
lightning_tasks.HandwritingTask.predictions_name: null
lightning_tasks.HandwritingTask.setup: [self, stage]
lightning_tasks.HandwritingTask.staged_settings: null
lightning_tasks.HandwritingTask.test_step: [self, batch, batch_idx]
lightning_tasks.HandwritingTask.training_step: [self, batch, batch_idx]
lightning_tasks.HandwritingTask.validation_step: [self, batch, batch_idx, dataloader_idx=0]
lightning_tasks.HandwritingTask.write: [self, text, redo=(), '**options']
lightning_tasks.HandwritingTask.writer: null
lightning_tasks.HandwritingTask.writing_predictions: [folder]
lightning_tasks.InputError: null
lightning_tasks.LorenzTask: [name='unet', network_args=None, network=None, init_from=None, init_weights='auto', init_optimizer=False,
  init_schedule=False, lr=0.001, clamp=0.01, gradient_clip=0.01, batch_statistics=None, dropout=None, mean=None, std=None,
  sites=None, system=None, schedule=None, compile=False]
lightning_tasks.LorenzTask.after_optimizer_step: [self]
lightning_tasks.LorenzTask.check_data: [self, datamodule, stage]
lightning_tasks.LorenzTask.configure_gradient_clipping: [self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None]
lightning_tasks.LorenzTask.configure_optimizers: [self]
lightning_tasks.LorenzTask.describe: [self]
lightning_tasks.LorenzTask.draw_figures: [self, datamodule, folder]
lightning_tasks.LorenzTask.exportable: [self]
lightning_tasks.LorenzTask.fixed_settings: null
lightning_tasks.LorenzTask.forward: [self, states]
lightning_tasks.LorenzTask.headline_metrics: null
lightning_tasks.LorenzTask.neutral_settings: null
lightning_tasks.LorenzTask.next_command: null
lightning_tasks.LorenzTask.on_load_checkpoint: [self, checkpoint]
lightning_tasks.LorenzTask.on_save_checkpoint: [self, checkpoint]
lightning_tasks.LorenzTask.on_test_epoch_end: [self]
lightning_tasks.LorenzTask.on_test_epoch_start: [self]
lightning_tasks.LorenzTask.on_train_batch_start: [self, batch, batch_idx]
lightning_tasks.LorenzTask.on_train_epoch_start: [self]
lightning_tasks.LorenzTask.on_train_start: [self]
lightning_tasks.LorenzTask.on_validation_epoch_end: [self]
lightning_tasks.LorenzTask.on_validation_epoch_start: [self]
lightning_tasks.LorenzTask.predict_step: [self, batch, batch_idx=0]
lightning_tasks.LorenzTask.predictions_name: null
lightning_tasks.LorenzTask.rollout: [self, states, leads]
lightning_tasks.LorenzTask.settings_changed: [self]
lightning_tasks.LorenzTask.setup: [self, stage]
lightning_tasks.LorenzTask.staged_settings: null
lightning_tasks.LorenzTask.surrogate: null
lightning_tasks.LorenzTask.take_results: [self, entry]
lightning_tasks.LorenzTask.test_step: [self, batch, batch_idx]
lightning_tasks.LorenzTask.training_step: [self, batch, batch_idx]
lightning_tasks.LorenzTask.useful_threads: null
lightning_tasks.LorenzTask.validation_step: [self, batch, batch_idx, dataloader_idx=0]
lightning_tasks.LorenzTask.writing_predictions: [path]
lightning_tasks.MemoryTask: [language_model=None, dtype='auto', rope_theta=None, max_positions=None, interval=None, cache_size=None,
  selection=None, threshold_shift=None, temperature=None, window=32, hop=16, ema=0.99, learned_ema=False, recency_features=8,
  recency_from=0, scorer='bam', bam_width=32, bam_heads=1, bam_bias=True, bam_mask='backward', bam_multiplies=True, mlp_depth=None,
  mlp_width=None, mlp_bias=True, mlp_activation='relu', mlp_residual_first=True, mlp_residual=True, sharing='shared', shared_parts=(),
  population=16, population_slices=1, sigma=0.065, elite_ratio=0.5, cma_rates=None, decompose_every=None, clip=None, init_range=None,
  measure='metric', normalize=True, evaluate='mean', statistics_from='solution', statistics_freeze_after=1, statistics_every=10,
  statistics_merge='mean', sparsity_weight=0.0, sparsity_per_head=False, sparsity_target=None, l2_weight=0.0, l2_target=None,
  adapt_every=1, adapt_optimizer='adam', adapt_lr=0.05, adapt_logarithm=True, candidates=None, candidate_temperature=1.0,
  patience=None, cache_details=False, cache_details_per_task=False, chunk_size=128, batch_tokens=32768, init_from=None, init_weights='auto',
  inherited=None]
lightning_tasks.MemoryTask.after_optimizer_step: [self]
lightning_tasks.MemoryTask.check_data: [self, datamodule, stage]
lightning_tasks.MemoryTask.check_ranks: [self, world_size]
lightning_tasks.MemoryTask.configure_optimizers: [self]
lightning_tasks.MemoryTask.count_samples: [self, batch]
lightning_tasks.MemoryTask.describe: [self]
lightning_tasks.MemoryTask.draw_figures: [self, datamodule, folder]
lightning_tasks.MemoryTask.examiner: null
lightning_tasks.MemoryTask.exportable: [self]
lightning_tasks.MemoryTask.fixed_settings: null
lightning_tasks.MemoryTask.format_results: [self, results]
lightning_tasks.MemoryTask.forward: [self, features]
lightning_tasks.MemoryTask.headline_metrics: null
lightning_tasks.MemoryTask.neutral_settings: null
lightning_tasks.MemoryTask.next_command: null
lightning_tasks.MemoryTask.on_load_checkpoint: [self, checkpoint]
lightning_tasks.MemoryTask.on_save_checkpoint: [self, checkpoint]
lightning_tasks.MemoryTask.on_test_epoch_end: [self]
lightning_tasks.MemoryTask.on_test_epoch_start: [self]
lightning_tasks.MemoryTask.on_train_start: [self]
lightning_tasks.MemoryTask.on_validation_epoch_end: [self]
lightning_tasks.MemoryTask.on_validation_epoch_start: [self]
lightning_tasks.MemoryTask.policy: null
lightning_tasks.MemoryTask.predict_step: [self, batch, batch_idx=0]
lightning_tasks.MemoryTask.predictions_name: null
lightning_tasks.MemoryTask.settings_changed: [self]
lightning_tasks.MemoryTask.setup: [self, stage]
lightning_tasks.MemoryTask.staged_settings: null
lightning_tasks.MemoryTask.take_results: [self, entry]
lightning_tasks.MemoryTask.test_step: [self, batch, batch_idx]
lightning_tasks.MemoryTask.training_step: [self, batch, batch_idx]
lightning_tasks.MemoryTask.validation_step: [self, batch, batch_idx, dataloader_idx=0]
lightning_tasks.MemoryTask.writing_predictions: [path]
lightning_tasks.Report: [runs, x='step', metrics=()]
lightning_tasks.Report.plot: [self, '*names', '*, x=None']
lightning_tasks.Report.rows: null
lightning_tasks.Report.save: [self, out]
lightning_tasks.ResumableLoader: [batches, num_workers=0, pin_memory=False]
lightning_tasks.ResumableLoader.batch_sampler: null
lightning_tasks.ResumableLoader.from_dataset: [dataset, batch_size, '*, shuffle=True', '*, seed=None', '*, collate_fn=default_collate',
  '*, num_workers=0', '*, pin_memory=False']
lightning_tasks.ResumableLoader.load_state_dict: [self, state]
lightning_tasks.ResumableLoader.sampler: null
lightning_tasks.ResumableLoader.set_epoch: [self, epoch]
lightning_tasks.ResumableLoader.state_dict: [self]
lightning_tasks.Run: [path, headline_metrics=None]
lightning_tasks.Run.best: null
lightning_tasks.Run.latest: null
lightning_tasks.Run.metrics: null
lightning_tasks.Run.plot: [self, '*names', '*, x=''step''']
lightning_tasks.Run.status: null
lightning_tasks.RunFailed: null
lightning_tasks.VisionTask: [name='resnet18', pretrained=False, network_args=None, network=None, classes=None, num_classes=None,
  init_from=None, init_weights='auto', init_optimizer=False, mean=None, std=None, preprocessing=None, weight_standardization=False,
  init_gamma=None, bn_momentum=None, channels_last=True, freeze_backbone=False, backbone_lr_scale=1.0, optimizer='sgd', lr=0.1,
  momentum=0.0, weight_decay=0.0001, optimizer_args=None, filter_from_wd=None, criterion='cross_entropy', criterion_args=None,
  label_smoothing=0.0, one_hot_targets=False, mixup_alpha=0.0, cutmix_alpha=0.0, mix_prob=0.5, histograms=False, compile=False]
lightning_tasks.VisionTask.after_optimizer_step: [self]
lightning_tasks.VisionTask.check_data: [self, datamodule, stage]
lightning_tasks.VisionTask.classes: null
lightning_tasks.VisionTask.configure_optimizers: [self]
lightning_tasks.VisionTask.describe: [self]
lightning_tasks.VisionTask.draw_figures: [self, datamodule, folder]
lightning_tasks.VisionTask.exportable: [self]
lightning_tasks.VisionTask.fixed_settings: null
lightning_tasks.VisionTask.forward: [self, images]
lightning_tasks.VisionTask.headline_metrics: null
lightning_tasks.VisionTask.logits: [self, images]
lightning_tasks.VisionTask.neutral_settings: null
lightning_tasks.VisionTask.on_load_checkpoint: [self, checkpoint]
lightning_tasks.VisionTask.on_save_checkpoint: [self, checkpoint]
lightning_tasks.VisionTask.on_test_epoch_end: [self]
lightning_tasks.VisionTask.on_test_epoch_start: [self]
lightning_tasks.VisionTask.on_train_epoch_start: [self]
lightning_tasks.VisionTask.on_train_start: [self]
lightning_tasks.VisionTask.on_validation_epoch_end: [self]
lightning_tasks.VisionTask.on_validation_epoch_start: [self]
lightning_tasks.VisionTask.predict_step: [self, batch, batch_idx=0]
lightning_tasks.VisionTask.predictions_name: null
lightning_tasks.VisionTask.settings_changed: [self]
lightning_tasks.VisionTask.setup: [self, stage]
lightning_tasks.VisionTask.staged_settings: null
lightning_tasks.VisionTask.take_results: [self, entry]
lightning_tasks.VisionTask.test_step: [self, batch, batch_idx]
lightning_tasks.VisionTask.training_step: [self, batch, batch_idx]
lightning_tasks.VisionTask.validation_step: [self, batch, batch_idx, dataloader_idx=0]
lightning_tasks.VisionTask.writing_predictions: [path]
lightning_tasks.assimilate: [source=None, problem=None, out=None, '*, cycles=None', '*, window=4', '*, method=''lbfgs''',
  '*, iterations=1000', '*, tolerance=None', '*, update_every=None', '*, update_lr=0.0001', '*, noise_free=False', '*, seed=100',
  '*, weights=''auto''', '*, overrides=None']
lightning_tasks.export: [source, out, weights='auto']
lightning_tasks.fit: [config, overrides=None, '*, name=None', '*, fresh=False', '*, callbacks=()']
lightning_tasks.forecast: [source, out=None, '*, leads=200', '*, members=1000', '*, climate_steps=30000', '*, weights=''auto''',
  '*, overrides=None']
lightning_tasks.load: [source, weights='auto', into=None]
lightning_tasks.predict: [source, overrides=None, weights='auto', out=None]
lightning_tasks.report: [runs, out=None, '*, x=''step''', '*, metrics=()']
lightning_tasks.test: [source, overrides=None, weights='auto']
lightning_tasks.validate: [source, overrides=None, weights='auto']
lightning_tasks.callbacks.AdaptiveWeightDecay: [groups=None, baselines=None, strength=2.0, sensitivity=1.5, lr_exponent=0.0,
  refresh_every_n_batches=10, refresh_until_samples=None, average_over_batches=None]
lightning_tasks.callbacks.AdaptiveWeightDecay.after_step: [self, loop]
lightning_tasks.callbacks.AdaptiveWeightDecay.before_batch: [self, loop]
lightning_tasks.callbacks.AdaptiveWeightDecay.before_step: [self, loop]
lightning_tasks.callbacks.AdaptiveWeightDecay.finish: [self]
lightning_tasks.callbacks.AdaptiveWeightDecay.load_state_dict: [self, state_dict]
lightning_tasks.callbacks.AdaptiveWeightDecay.order: null
lightning_tasks.callbacks.AdaptiveWeightDecay.read_optimizer: [self, loop]
lightning_tasks.callbacks.AdaptiveWeightDecay.reset: [self]
lightning_tasks.callbacks.AdaptiveWeightDecay.restore: [self, state]
lightning_tasks.callbacks.AdaptiveWeightDecay.setup: [self, trainer, pl_module, stage]
lightning_tasks.callbacks.AdaptiveWeightDecay.start: [self, loop]
lightning_tasks.callbacks.AdaptiveWeightDecay.state_dict: [self]
lightning_tasks.callbacks.AdaptiveWeightDecay.weights: [self]
lightning_tasks.callbacks.AdaptiveWeightDecay.weights_name: null
lightning_tasks.callbacks.BatchRenorm: [num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True, device=None,
  dtype=None, '*, bias=True']
lightning_tasks.callbacks.BatchRenorm.dmax: null
lightning_tasks.callbacks.BatchRenorm.forward: [self, input]
lightning_tasks.callbacks.BatchRenorm.rmax: null
lightning_tasks.callbacks.BatchRenorm.set_renorm_limits: [self, rmax, dmax, momentum=None]
lightning_tasks.callbacks.BatchRenormSchedule: [target_rmax=3.0, target_dmax=5.0, adjustment_samples=500000, momentum=None,
  refresh_every_n_batches=1]
lightning_tasks.callbacks.BatchRenormSchedule.after_step: [self, loop]
lightning_tasks.callbacks.BatchRenormSchedule.before_batch: [self, loop]
lightning_tasks.callbacks.BatchRenormSchedule.before_step: [self, loop]
lightning_tasks.callbacks.BatchRenormSchedule.finish: [self]
lightning_tasks.callbacks.BatchRenormSchedule.load_state_dict: [self, state_dict]
lightning_tasks.callbacks.BatchRenormSchedule.order: null
lightning_tasks.callbacks.BatchRenormSchedule.read_optimizer: [self, loop]
lightning_tasks.callbacks.BatchRenormSchedule.reset: [self]
lightning_tasks.callbacks.BatchRenormSchedule.restore: [self, state]
lightning_tasks.callbacks.BatchRenormSchedule.setup: [self, trainer, pl_module, stage]
lightning_tasks.callbacks.BatchRenormSchedule.start: [self, loop]
lightning_tasks.callbacks.BatchRenormSchedule.state_dict: [self]
lightning_tasks.callbacks.BatchRenormSchedule.weights: [self]
lightning_tasks.callbacks.BatchRenormSchedule.weights_name: null
lightning_tasks.callbacks.EMA: [decay, every_n_steps=1, start_step=0, average_buffers=True, validate=True, count_within_epoch=False]
lightning_tasks.callbacks.EMA.after_step: [self, loop]
lightning_tasks.callbacks.EMA.averaged_state_dict: [self, module]
lightning_tasks.callbacks.EMA.before_batch: [self, loop]
lightning_tasks.callbacks.EMA.before_step: [self, loop]
lightning_tasks.callbacks.EMA.copy_to: [self, module]
lightning_tasks.callbacks.EMA.finish: [self]
lightning_tasks.callbacks.EMA.load_state_dict: [self, state_dict]
lightning_tasks.callbacks.EMA.order: null
lightning_tasks.callbacks.EMA.read_optimizer: [self, loop]
lightning_tasks.callbacks.EMA.reset: [self]
lightning_tasks.callbacks.EMA.restore: [self, state]
lightning_tasks.callbacks.EMA.setup: [self, trainer, pl_module, stage]
lightning_tasks.callbacks.EMA.share: [self]
lightning_tasks.callbacks.EMA.start: [self, loop]
lightning_tasks.callbacks.EMA.state_dict: [self]
lightning_tasks.callbacks.EMA.weights: [self]
lightning_tasks.callbacks.EMA.weights_name: null
lightning_tasks.callbacks.Lookahead: [k=6, alpha=0.5, scale_lr=False, reset_at_epoch_end=False, measure_slow_only=False, validate=True]
lightning_tasks.callbacks.Lookahead.after_step: [self, loop]
lightning_tasks.callbacks.Lookahead.before_batch: [self, loop]
lightning_tasks.callbacks.Lookahead.before_step: [self, loop]
lightning_tasks.callbacks.Lookahead.finish: [self]
lightning_tasks.callbacks.Lookahead.load_state_dict: [self, state_dict]
lightning_tasks.callbacks.Lookahead.order: null
lightning_tasks.callbacks.Lookahead.read_optimizer: [self, loop]
lightning_tasks.callbacks.Lookahead.reset: [self]
lightning_tasks.callbacks.Lookahead.restore: [self, state]
lightning_tasks.callbacks.Lookahead.setup: [self, trainer, pl_module, stage]
lightning_tasks.callbacks.Lookahead.start: [self, loop]
lightning_tasks.callbacks.Lookahead.state_dict: [self]
lightning_tasks.callbacks.Lookahead.weights: [self]
lightning_tasks.callbacks.Lookahead.weights_name: null
lightning_tasks.callbacks.SWASnapshots: [period_samples, scale=8.0, start_step=0, average_buffers=False, validate=False]
lightning_tasks.callbacks.SWASnapshots.after_step: [self, loop]
lightning_tasks.callbacks.SWASnapshots.averaged_state_dict: [self, module]
lightning_tasks.callbacks.SWASnapshots.before_batch: [self, loop]
lightning_tasks.callbacks.SWASnapshots.before_step: [self, loop]
lightning_tasks.callbacks.SWASnapshots.copy_to: [self, module]
lightning_tasks.callbacks.SWASnapshots.finish: [self]
lightning_tasks.callbacks.SWASnapshots.load_state_dict: [self, state_dict]
lightning_tasks.callbacks.SWASnapshots.order: null
lightning_tasks.callbacks.SWASnapshots.read_optimizer: [self, loop]
lightning_tasks.callbacks.SWASnapshots.reset: [self]
lightning_tasks.callbacks.SWASnapshots.restore: [self, state]
lightning_tasks.callbacks.SWASnapshots.setup: [self, trainer, pl_module, stage]
lightning_tasks.callbacks.SWASnapshots.share: [self]
lightning_tasks.callbacks.SWASnapshots.start: [self, loop]
lightning_tasks.callbacks.SWASnapshots.state_dict: [self]
lightning_tasks.callbacks.SWASnapshots.weights: [self]
lightning_tasks.callbacks.SWASnapshots.weights_name: null
lightning_tasks.callbacks.SafeCheckpoint: [dirpath, every_minutes=5.0, every_n_steps=None, monitor='val/loss', mode='min',
  keep_earlier=3, longterm_every_hours=12.0, longterm_every_n_steps=None, time_limit=None, later_on_tie=False]
lightning_tasks.callbacks.SafeCheckpoint.amend_data_state: [self, trainer]
lightning_tasks.callbacks.SafeCheckpoint.best_model_path: null
lightning_tasks.callbacks.SafeCheckpoint.last_model_path: null
lightning_tasks.callbacks.SafeCheckpoint.load_state_dict: [self, state_dict]
lightning_tasks.callbacks.SafeCheckpoint.on_exception: [self, trainer, pl_module, exception]
lightning_tasks.callbacks.SafeCheckpoint.on_sanity_check_start: [self, trainer, pl_module]
lightning_tasks.callbacks.SafeCheckpoint.on_save_checkpoint: [self, trainer, pl_module, checkpoint]
lightning_tasks.callbacks.SafeCheckpoint.on_train_batch_end: [self, trainer, pl_module, outputs, batch, batch_idx]
lightning_tasks.callbacks.SafeCheckpoint.on_train_end: [self, trainer, pl_module]
lightning_tasks.callbacks.SafeCheckpoint.on_train_epoch_end: [self, trainer, pl_module]
lightning_tasks.callbacks.SafeCheckpoint.on_train_start: [self, trainer, pl_module]
lightning_tasks.callbacks.SafeCheckpoint.on_validation_end: [self, trainer, pl_module]
lightning_tasks.callbacks.SafeCheckpoint.resume_path: [self]
lightning_tasks.callbacks.SafeCheckpoint.setup: [self, trainer, pl_module, stage]
lightning_tasks.callbacks.SafeCheckpoint.start_new_best: [self, trainer, old_name]
lightning_tasks.callbacks.SafeCheckpoint.state_dict: [self]
lightning_tasks.callbacks.SafeCheckpoint.stop_if_asked: [self, trainer]
lightning_tasks.callbacks.SafeCheckpoint.teardown: [self, trainer, pl_module, stage]
lightning_tasks.callbacks.StagedLR: [phases=None, unit='epoch', scale=1.0, warmup=None, group_factors=None, refresh_every_n_batches=1,
  refresh_until_samples=None, reference_batch_size=None]
lightning_tasks.callbacks.StagedLR.after_step: [self, loop]
lightning_tasks.callbacks.StagedLR.before_batch: [self, loop]
lightning_tasks.callbacks.StagedLR.before_step: [self, loop]
lightning_tasks.callbacks.StagedLR.finish: [self]
lightning_tasks.callbacks.StagedLR.load_state_dict: [self, state_dict]
lightning_tasks.callbacks.StagedLR.order: null
lightning_tasks.callbacks.StagedLR.read_optimizer: [self, loop]
lightning_tasks.callbacks.StagedLR.reset: [self]
lightning_tasks.callbacks.StagedLR.restore: [self, state]
lightning_tasks.callbacks.StagedLR.setup: [self, trainer, pl_module, stage]
lightning_tasks.callbacks.StagedLR.start: [self, loop]
lightning_tasks.callbacks.StagedLR.state_dict: [self]
lightning_tasks.callbacks.StagedLR.weights: [self]
lightning_tasks.callbacks.StagedLR.weights_name: null
lightning_tasks.callbacks.Stages: [stages]
lightning_tasks.callbacks.Stages.epochs: null
lightning_tasks.callbacks.Stages.find: [trainer]
lightning_tasks.callbacks.Stages.first_epoch: [self, index]
lightning_tasks.callbacks.Stages.load_state_dict: [self, state_dict]
lightning_tasks.callbacks.Stages.of: [trainer]
lightning_tasks.callbacks.Stages.on_fit_start: [self, trainer, pl_module]
lightning_tasks.callbacks.Stages.on_save_checkpoint: [self, trainer, pl_module, checkpoint]
lightning_tasks.callbacks.Stages.on_train_epoch_end: [self, trainer, pl_module]
lightning_tasks.callbacks.Stages.on_train_epoch_start: [self, trainer, pl_module]
lightning_tasks.callbacks.Stages.on_validation_end: [self, trainer, pl_module]
lightning_tasks.callbacks.Stages.position: null
lightning_tasks.callbacks.Stages.put_first: [trainer]
lightning_tasks.callbacks.Stages.rate_at: [self, epoch]
lightning_tasks.callbacks.Stages.rehearse: [self, module, data, check=<lambda>]
lightning_tasks.callbacks.Stages.setup: [self, trainer, pl_module, stage]
lightning_tasks.callbacks.Stages.stage: null
lightning_tasks.callbacks.Stages.state_dict: [self]
lightning_tasks.callbacks.convert_batch_norm: [module]
lightning_tasks.callbacks.load_averaged_weights: [checkpoint]
lightning_tasks.callbacks.recompute_batch_norm: [module, batches, forward=None]
lightning_tasks.datamodules.GoDataModule: [path=None, val_path=None, test_path=None, batch_size=64, val_fraction=0.1, val_max_rows=None,
  samples_per_epoch=None, shuffle=True, shuffle_rows=50000, random_symmetry=True, history_masking=True, augment_validation=False,
  pos_len=None, num_workers=0, seed=None, live=False, sub_epochs=1, bucket_per_new_row=None, bucket_size=None, stop_when_bucket_limited=False,
  max_samples_since_reload=None, no_repeat_files=False, quit_if_no_data=False, max_training_samples=None, randomize_val=False,
  sleep_seconds_per_epoch=0.0, poll_seconds=5.0, val_batch_size=None]
lightning_tasks.datamodules.GoDataModule.check_input: [self, stage, world_size=1]
lightning_tasks.datamodules.GoDataModule.common_names: null
lightning_tasks.datamodules.GoDataModule.example_batch: [self, size]
lightning_tasks.datamodules.GoDataModule.file_without: [self, array, stage]
lightning_tasks.datamodules.GoDataModule.load_state_dict: [self, state_dict]
lightning_tasks.datamodules.GoDataModule.neutral_settings: null
lightning_tasks.datamodules.GoDataModule.predict_dataloader: [self]
lightning_tasks.datamodules.GoDataModule.setup: [self, stage]
lightning_tasks.datamodules.GoDataModule.staged_settings: null
lightning_tasks.datamodules.GoDataModule.state_dict: [self]
lightning_tasks.datamodules.GoDataModule.take_over_katago_state: [self, train_state]
lightning_tasks.datamodules.GoDataModule.test_dataloader: [self]
lightning_tasks.datamodules.GoDataModule.train_dataloader: [self]
lightning_tasks.datamodules.GoDataModule.val_dataloader: [self]
lightning_tasks.datamodules.GoDataModule.wants_checkpoint: null
lightning_tasks.datamodules.GoDataModule.window: null
lightning_tasks.datamodules.HandwritingDataModule: [path=None, val_path=None, test_path=None, batch_size=32, val_batch_size=32,
  num_words=5, train_size=497000, val_size=None, val_fraction=0.05, scale=None, augment=None, 'shear=(-0.22, -0.18)', 'stretch=(0.9,
    1.1)', downsample_mean=0.65, downsample_width=0.1, drop_probability=0.05, num_workers=None, seed=None]
lightning_tasks.datamodules.HandwritingDataModule.check_input: [self, stage, world_size=1]
lightning_tasks.datamodules.HandwritingDataModule.hand: [self]
lightning_tasks.datamodules.HandwritingDataModule.neutral_settings: null
lightning_tasks.datamodules.HandwritingDataModule.predict_dataloader: [self]
lightning_tasks.datamodules.HandwritingDataModule.serve: [self, form]
lightning_tasks.datamodules.HandwritingDataModule.settings_changed: [self]
lightning_tasks.datamodules.HandwritingDataModule.settings_of_path: null
lightning_tasks.datamodules.HandwritingDataModule.shown_examples: [self, count]
lightning_tasks.datamodules.HandwritingDataModule.staged_settings: null
lightning_tasks.datamodules.HandwritingDataModule.test_dataloader: [self]
lightning_tasks.datamodules.HandwritingDataModule.train_dataloader: [self]
lightning_tasks.datamodules.HandwritingDataModule.val_dataloader: [self]
lightning_tasks.datamodules.LorenzDataModule: [path=None, val_path=None, test_path=None, batch_size=250, val_batch_size=2000,
  rollout=10, val_fraction=0.1, standardize=False, time_column=None, shuffle=True, members=100, val_members=100, snapshots=21,
  sites=40, forcing=8.0, time_step=0.01, snapshot_steps=5, spinup=100, perturbation=0.1, ensemble_seed=0, val_seed=None, seed=None,
  num_workers=0]
lightning_tasks.datamodules.LorenzDataModule.check_input: [self, stage, world_size=1]
lightning_tasks.datamodules.LorenzDataModule.fixed_settings: null
lightning_tasks.datamodules.LorenzDataModule.neutral_settings: null
lightning_tasks.datamodules.LorenzDataModule.predict_dataloader: [self]
lightning_tasks.datamodules.LorenzDataModule.settings_changed: [self]
lightning_tasks.datamodules.LorenzDataModule.settings_of_path: null
lightning_tasks.datamodules.LorenzDataModule.setup: [self, stage]
lightning_tasks.datamodules.LorenzDataModule.staged_settings: null
lightning_tasks.datamodules.LorenzDataModule.statistics: [self]
lightning_tasks.datamodules.LorenzDataModule.system: null
lightning_tasks.datamodules.LorenzDataModule.test_dataloader: [self]
lightning_tasks.datamodules.LorenzDataModule.train_dataloader: [self]
lightning_tasks.datamodules.LorenzDataModule.trajectories: [self, stage]
lightning_tasks.datamodules.LorenzDataModule.truth: [self, members, leads]
lightning_tasks.datamodules.LorenzDataModule.val_dataloader: [self]
lightning_tasks.datamodules.MemoryDataModule: [path=None, val_path=None, test_path=None, tasks=None, val_tasks=None, generated='demo',
  context_words=None, batch_size=16, tasks_per_generation=None, generations_per_epoch=10, val_size=128, val_batch_size=64,
  val_fraction=0.25, train_eval_size=None, templates_path=None, chat_template=False, max_tokens=None, metrics=None, new_tokens=None,
  reference_path=None, seed=None, num_workers=0]
lightning_tasks.datamodules.MemoryDataModule.check_input: [self, stage, world_size=1]
lightning_tasks.datamodules.MemoryDataModule.examples: [self, stage]
lightning_tasks.datamodules.MemoryDataModule.neutral_settings: null
lightning_tasks.datamodules.MemoryDataModule.predict_dataloader: [self]
lightning_tasks.datamodules.MemoryDataModule.settings_changed: [self]
lightning_tasks.datamodules.MemoryDataModule.settings_of_path: null
lightning_tasks.datamodules.MemoryDataModule.staged_settings: null
lightning_tasks.datamodules.MemoryDataModule.test_dataloader: [self]
lightning_tasks.datamodules.MemoryDataModule.train_dataloader: [self]
lightning_tasks.datamodules.MemoryDataModule.val_dataloader: [self]
lightning_tasks.datamodules.VisionDataModule: [path=None, val_path=None, test_path=None, batch_size=64, val_batch_size=None,
  val_fraction=None, image_size=None, crop_fraction=None, full_crop=False, interpolation=None, min_area=0.08, 'aspect_range=(0.75,
    1.25)', random_interpolation=False, blur_prob=0.0, color_twist_prob=0.0, 'contrast_range=(0.7, 1.3)', 'brightness_range=(0.7,
    1.3)', 'saturation_range=(0.7, 1.3)', hue_degrees=20.0, gray_prob=0.0, re_prob=0.0, re_count=3, flip_prob=0.5, shuffle=True,
  bad_files='error', max_pixels=120000000, max_side=None, cache_path=None, use_tfrecords=False, class_names=None, num_classes=None,
  num_workers=None, seed=None]
lightning_tasks.datamodules.VisionDataModule.check_input: [self, stage, world_size=1]
lightning_tasks.datamodules.VisionDataModule.classes: null
lightning_tasks.datamodules.VisionDataModule.load_state_dict: [self, state_dict]
lightning_tasks.datamodules.VisionDataModule.neutral_settings: null
lightning_tasks.datamodules.VisionDataModule.own_classes: [self, stage]
lightning_tasks.datamodules.VisionDataModule.predict_dataloader: [self]
lightning_tasks.datamodules.VisionDataModule.preprocessing: null
lightning_tasks.datamodules.VisionDataModule.serve: [self, stage, classes, preprocessing]
lightning_tasks.datamodules.VisionDataModule.settings_changed: [self]
lightning_tasks.datamodules.VisionDataModule.settings_of_path: null
lightning_tasks.datamodules.VisionDataModule.setup: [self, stage]
lightning_tasks.datamodules.VisionDataModule.staged_settings: null
lightning_tasks.datamodules.VisionDataModule.state_dict: [self]
lightning_tasks.datamodules.VisionDataModule.test_dataloader: [self]
lightning_tasks.datamodules.VisionDataModule.train_dataloader: [self]
lightning_tasks.datamodules.VisionDataModule.val_dataloader: [self]
lightning_tasks.go.GoTask: null
lightning_tasks.go.KataGoExports: [folder=None, prefix=None, every_n_epochs=1, probability=1.0]
lightning_tasks.go.KataGoExports.load_state_dict: [self, state_dict]
lightning_tasks.go.KataGoExports.on_train_epoch_end: [self, trainer, pl_module]
lightning_tasks.go.KataGoExports.state_dict: [self]
lightning_tasks.go.KataGoExports.take_over_katago_state: [self, train_state]
lightning_tasks.go.KataGoFolder: [continue_from=None, longterm_every_hours=12.0, saves=True]
lightning_tasks.go.KataGoFolder.load_state_dict: [self, state_dict]
lightning_tasks.go.KataGoFolder.on_train_batch_end: [self, trainer, pl_module, outputs, batch, batch_idx]
lightning_tasks.go.KataGoFolder.on_train_epoch_end: [self, trainer, pl_module]
lightning_tasks.go.KataGoFolder.on_train_start: [self, trainer, pl_module]
lightning_tasks.go.KataGoFolder.on_validation_end: [self, trainer, pl_module]
lightning_tasks.go.KataGoFolder.setup: [self, trainer, pl_module, stage]
lightning_tasks.go.KataGoFolder.state_dict: [self]
lightning_tasks.memory.DEMO_MODEL: null
lightning_tasks.memory.Design: [interval=512, cache_size=None, selection='threshold', threshold_shift=0.0, temperature=1.0,
  window=32, hop=16, ema=0.99, learned_ema=False, recency_features=8, recency_from=0, scorer='bam', bam_width=32, bam_heads=1,
  bam_bias=True, bam_mask='backward', bam_multiplies=True, mlp_depth=None, mlp_width=None, mlp_bias=True, mlp_activation='relu',
  mlp_residual_first=True, mlp_residual=True, sharing='shared', shared_parts=()]
lightning_tasks.memory.Design.bam_bias: null
lightning_tasks.memory.Design.bam_heads: null
lightning_tasks.memory.Design.bam_mask: null
lightning_tasks.memory.Design.bam_multiplies: null
lightning_tasks.memory.Design.bam_width: null
lightning_tasks.memory.Design.cache_size: null
lightning_tasks.memory.Design.depth: null
lightning_tasks.memory.Design.ema: null
lightning_tasks.memory.Design.features: null
lightning_tasks.memory.Design.frequencies: null
lightning_tasks.memory.Design.hop: null
lightning_tasks.memory.Design.interval: null
lightning_tasks.memory.Design.learned_ema: null
lightning_tasks.memory.Design.mlp_activation: null
lightning_tasks.memory.Design.mlp_bias: null
lightning_tasks.memory.Design.mlp_depth: null
lightning_tasks.memory.Design.mlp_residual: null
lightning_tasks.memory.Design.mlp_residual_first: null
lightning_tasks.memory.Design.mlp_width: null
lightning_tasks.memory.Design.of: [settings]
lightning_tasks.memory.Design.recency_features: null
lightning_tasks.memory.Design.recency_from: null
lightning_tasks.memory.Design.scorer: null
lightning_tasks.memory.Design.selection: null
lightning_tasks.memory.Design.shared_parts: null
lightning_tasks.memory.Design.sharing: null
lightning_tasks.memory.Design.temperature: null
lightning_tasks.memory.Design.threshold_shift: null
lightning_tasks.memory.Design.window: null
lightning_tasks.memory.FullCache: [interval=512]
lightning_tasks.memory.FullCache.bind: [self, layers, heads]
lightning_tasks.memory.FullCache.common_tokens: null
lightning_tasks.memory.FullCache.interval: null
lightning_tasks.memory.FullCache.judge: [self, candidates]
lightning_tasks.memory.FullCache.sinks: null
lightning_tasks.memory.FullCache.tracker: [self, layer, members, device]
lightning_tasks.memory.H2O: [cache_size, interval=512]
lightning_tasks.memory.H2O.bind: [self, layers, heads]
lightning_tasks.memory.H2O.common_tokens: null
lightning_tasks.memory.H2O.interval: null
lightning_tasks.memory.H2O.judge: [self, candidates]
lightning_tasks.memory.H2O.tracker: [self, layer, members, device]
lightning_tasks.memory.L2: [cache_size, interval=512]
lightning_tasks.memory.L2.bind: [self, layers, heads]
lightning_tasks.memory.L2.common_tokens: null
lightning_tasks.memory.L2.interval: null
lightning_tasks.memory.L2.judge: [self, candidates]
lightning_tasks.memory.L2.tracker: [self, layer, members, device]
lightning_tasks.memory.MemoryPolicy: [design=None, parameters=None, mean=None, var=None, seed=0]
lightning_tasks.memory.MemoryPolicy.bind: [self, layers, heads]
lightning_tasks.memory.MemoryPolicy.common_tokens: null
lightning_tasks.memory.MemoryPolicy.judge: [self, candidates]
lightning_tasks.memory.MemoryPolicy.load: [source, '**settings']
lightning_tasks.memory.MemoryPolicy.tracker: [self, layer, members, device]
lightning_tasks.memory.MemoryTask: null
lightning_tasks.memory.Recency: [cache_size, interval=512, sinks=0]
lightning_tasks.memory.Recency.bind: [self, layers, heads]
lightning_tasks.memory.Recency.common_tokens: null
lightning_tasks.memory.Recency.interval: null
lightning_tasks.memory.Recency.judge: [self, candidates]
lightning_tasks.memory.Recency.sinks: null
lightning_tasks.memory.Recency.tracker: [self, layer, members, device]
lightning_tasks.memory.evicting: [model, policy, '*, chunk_size=128', '*, on_update=None']
lightning_tasks.vision.VisionTask: null
lightning_tasks.lorenz.Ensemble: [sites=40, forcing=8.0, time_step=0.01, snapshot_steps=5, spinup=100, perturbation=0.1, seed=0]
lightning_tasks.lorenz.Ensemble.advanced: [self, states, steps]
lightning_tasks.lorenz.Ensemble.attractor: [self, members, snapshots]
lightning_tasks.lorenz.Ensemble.base_state: null
lightning_tasks.lorenz.Ensemble.forcing: null
lightning_tasks.lorenz.Ensemble.interval: null
lightning_tasks.lorenz.Ensemble.members: [self, count, stream]
lightning_tasks.lorenz.Ensemble.perturbation: null
lightning_tasks.lorenz.Ensemble.seed: null
lightning_tasks.lorenz.Ensemble.sites: null
lightning_tasks.lorenz.Ensemble.snapshot_steps: null
lightning_tasks.lorenz.Ensemble.spinup: null
lightning_tasks.lorenz.Ensemble.stream: [self]
lightning_tasks.lorenz.Ensemble.time_step: null
lightning_tasks.lorenz.Ensemble.trajectories: [self, states, snapshots]
lightning_tasks.lorenz.LorenzTask: null
lightning_tasks.lorenz.Problem: [sites, obs, obs_sigma, b_inverse, background, truth=None, obs_every=1]
lightning_tasks.lorenz.Problem.arrays: [self]
lightning_tasks.lorenz.Problem.cycled_twin: [cycles, system=None, seed=100]
lightning_tasks.lorenz.Problem.obs_every: null
lightning_tasks.lorenz.Problem.of: [arrays, origin]
lightning_tasks.lorenz.Problem.read: [source]
lightning_tasks.lorenz.Problem.true_start: null
lightning_tasks.lorenz.Problem.truth: null
lightning_tasks.lorenz.Problem.twin: [system=None, seed=100, noise_free=False]
lightning_tasks.handwriting.HandwritingTask: null
lightning_tasks.handwriting.Page: [lines, paper]
lightning_tasks.handwriting.Page.save: [self, out, dpi=200]
lightning_tasks.handwriting.Page.svg: [self]
lightning_tasks.handwriting.Page.unfinished: null
