# A small network that sees only a point's neighbours, for a system whose dynamics are local.
#
# It has no waves and no ensembles, and a forecast takes a fraction of lorenz-general.yaml's time. Trained on a ring, it
# steps a ring of any size. data.path and data.system work as there. docs/results.md has the results.
seed_everything: 0

model:
  class_path: LorenzTask
  init_args:
    name: general
    clamp: 0.5
    gradient_clip: 1
    noise: 1

data:
  class_path: LorenzDataModule
  init_args:
    batch_size: 16
    val_batch_size: 100
    spinup: 2000
    members: 50
    snapshots: 101
    val_members: 10

trainer:
  devices: 1
  log_every_n_steps: 50
  num_sanity_val_steps: 0

stages:
  - {name: short, epochs: 25, lr: [0.01, 0], mode: cos, data: {rollout: 2}}
  - {name: long, epochs: 3, lr: [0.001, 0], mode: cos, data: {rollout: 10}, fresh_best: true, fresh_optimizer: true}

search:  # what `tune` tries
  model.lr: 5e-4..0.1:log
  data.batch_size: 8..64:log
