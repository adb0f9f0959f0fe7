fit: {config: null, weights: null, fresh: null, print_config: null, help: null, name: null, time_limit: null, seed_everything: null,
  ckpt_path: null, stages: null, logger: null, staged_lr: null, adaptive_weight_decay: null, brenorm: null, lookahead: null,
  swa: null, ema: null, checkpoint: null, trainer: null}
validate: {config: null, from: null, weights: null, print_config: null, help: null, name: null, time_limit: null, seed_everything: null,
  ckpt_path: null, stages: null, logger: null, staged_lr: null, adaptive_weight_decay: null, brenorm: null, lookahead: null,
  swa: null, ema: null, checkpoint: null, trainer: null}
test: {config: null, from: null, weights: null, print_config: null, help: null, name: null, time_limit: null, seed_everything: null,
  ckpt_path: null, stages: null, logger: null, staged_lr: null, adaptive_weight_decay: null, brenorm: null, lookahead: null,
  swa: null, ema: null, checkpoint: null, trainer: null}
predict: {config: null, from: null, weights: null, out: null, print_config: null, help: null, name: null, time_limit: null,
  seed_everything: null, ckpt_path: null, stages: null, logger: null, staged_lr: null, adaptive_weight_decay: null, brenorm: null,
  lookahead: null, swa: null, ema: null, checkpoint: null, trainer: null}
export: {config: null, from: null, weights: null, out: null, print_config: null, help: null, name: null, time_limit: null,
  seed_everything: null, ckpt_path: null, stages: null, logger: null, staged_lr: null, adaptive_weight_decay: null, brenorm: null,
  lookahead: null, swa: null, ema: null, checkpoint: null, trainer: null}
report: {help: null, out: report.html, x: step, metrics: null}
memory generate: {help: null, file: null, from: null, config: null, max-new-tokens: null, chat: null, picture: null, device: cpu}
go loop: {help: null, generations: '16', board-size: null, games: '160', visits: '24', min-rows: '6000', samples-per-generation: '24000',
  gate-games: '40', final-games: '100', time-limit: null, katago: null, threads: null}
go shuffle: {help: null, out-dir: null, min-rows: '250000', max-rows: null, expand-window-per-row: '1.0', taper-window-exponent: '1.0',
  taper-window-scale: --min-rows, add-to-data-rows: '0.0', add-to-window-size: null, keep-target-rows: '20000000', approx-rows-per-out-file: '70000',
  val-fraction: null, only-include-md5-path-prop-lbound: '0.0', only-include-md5-path-prop-ubound: '1.0', include-meta: null,
  exclude-qvalues: null, exclude: null, exclude-prefix: null, exclude-basename: null, skip-mtime-range-start: null, skip-mtime-range-end: null,
  summary-file: null, order: mtime, seed: '0', num-processes: null, worker-group-size: '80000', approx-rows-per-bucket: null,
  out-tmp-dir: null, dry-run-print-resource-cost: null, batch-size: null, ensure-batch-multiple: null, num-waves: null, output-npz: null}
go train: {help: null, traindir: null, datadir: null, latestdatadir: null, pos-len: null, batch-size: null, model-kind: null,
  initial-checkpoint: null, exportdir: null, exportprefix: null, no-export: null, epochs-per-export: '1', export-prob: '1.0',
  samples-per-epoch: '1000000', sub-epochs: '1', max-epochs-this-instance: null, max-training-samples: null, sleep-seconds-per-epoch: '1',
  max-train-bucket-per-new-data: null, max-train-bucket-size: null, stop-when-train-bucket-limited: null, max-train-steps-since-last-reload: null,
  no-repeat-files: null, quit-if-no-data: null, max-val-samples: null, randomize-val: null, lr-scale: '1', lr-scale-auto: null,
  no-lr-warmup: null, gnorm-clip-scale: '1.0', gnorm-stats-debug: null, swa-period-samples: null, swa-scale: '8.0', lookahead-k: '6',
  lookahead-alpha: '0.5', lookahead-print: null, multi-gpus: null, use-fp16: null, use-bf16: null, use-adamw: null, use-muon: null,
  muon-adam-lr-factor: null, compile: null, no-compile: null, brenorm-avg-momentum: null, brenorm-target-rmax: null, brenorm-target-dmax: null,
  brenorm-adjustment-scale: null, soft-policy-weight-scale: '8.0', value-loss-scale: '0.6', td-value-loss-scales: '0.6,0.6,0.6',
  seki-loss-scale: '1.0', variance-time-loss-scale: '1.0', main-loss-scale: null, intermediate-loss-scale: null, disable-optimistic-policy: null,
  meta-kata-only-soft-policy: null, print-config: null}
go export: {help: null, name: null, weights: null, as-version: null}
go convert: {help: null}
go match: {help: null, games: '100', visits: '32', board-size: '9', komi: null, out: matches, katago: null, threads: null}
lorenz forecast: {help: null, from: null, config: null, weights: auto, out: null, leads: '200', members: '1000', climate-steps: '30000'}
lorenz assimilate: {help: null, from: null, config: null, weights: auto, physical: null, problem: null, out: null, cycles: null,
  window: '4', method: lbfgs, iterations: '1000', tolerance: null, update-every: null, update-lr: '0.0001', noise-free: null,
  seed: '100'}
handwriting write: {help: null, file: null, from: null, config: null, weights: auto, out: page.svg, temperature: '0.5', top-k: null,
  greedy: null, seed: '0', words-at-once: '2', numbers: null, redo: null, width: '180', size: '12', line-spacing: '1', space: null,
  margin: '10', pen-width: '0.35', color: midnightblue, caption: null, layout: wrap, dpi: '200', device: cpu}
handwriting record: {help: null, words: null, count: '3500', out: record.html, no-open: null}
