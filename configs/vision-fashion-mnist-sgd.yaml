# All of Fashion-MNIST with SGD and growing images, in under ten minutes on two cores.
#
# Validation uses 3,000 of the training images. The 10,000 test images are read by `test` alone.
# docs/results.md has the measured results.
seed_everything: 0

model:
  class_path: VisionTask
  init_args:
    name: small32
    momentum: 0.9
    weight_decay: 3e-4
    label_smoothing: 0.1

data:
  class_path: VisionDataModule
  init_args:
    path: /usr/share/datasets/fashion-mnist
    class_names: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
    val_fraction: 0.05
    batch_size: 64
    image_size: 28
    full_crop: true
    min_area: 1

trainer:
  devices: 1
  log_every_n_steps: 50
  num_sanity_val_steps: 0

stages:
  - {name: warmup, epochs: 1, lr: [0.001, 0.08], data: {image_size: 16}}
  - {name: small, epochs: 2, lr: [0.08, 0.06]}
  - {name: medium, epochs: 2, lr: [0.06, 0.04], data: {image_size: 20}}
  - {name: full, epochs: 4, lr: [0.04, 0], data: {image_size: 28}}

checkpoint:
  monitor: val/top1
  mode: max
  later_on_tie: true
