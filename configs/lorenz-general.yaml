# A network that knows no equations learns a system from its trajectories, and then the noise for its ensembles.
#
# Without data.path the members are spun up until they cover Lorenz-96's whole attractor. data.system names another
# system, and data.path takes your own NetCDF, Zarr, arrays or table. docs/results.md has the results.
# On a CPU it takes two to three minutes for Lorenz-96, and ten for 2,400 snapshots of 6,000 values. --length 4 trains longer.
seed_everything: 0

model:
  class_path: LorenzTask
  init_args:
    name: multiscale
    stochastic: true
    clamp: 0.5
    gradient_clip: 1
    noise: 1

data:
  class_path: LorenzDataModule
  init_args:
    batch_size: 4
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
  - {name: short, epochs: 5, lr: [0.03, 0], mode: cos, data: {rollout: 2}}
  - name: long
    epochs: 1
    lr: [3e-4, 0]
    mode: cos
    data: {rollout: 10, epoch_windows: 400}
    fresh_best: true
    fresh_optimizer: true
  - name: spread  # the network stays as it is, and the noise that makes its ensembles is learnt
    epochs: 1
    lr: [0.03, 0]
    mode: cos
    data: {rollout: 10, epoch_windows: 500, batch_size: 2}
    model: {loss: crps}
    fresh_best: true
    fresh_optimizer: true

search:  # what `tune` tries
  model.lr: 5e-4..0.1:log
  data.batch_size: 2..32:log
