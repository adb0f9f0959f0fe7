# Learn a real hand in 30 CPU minutes. Give a bank of recorded words as --data.path FILE.
#
# One word to an example keeps attention cheap, and shows soonest which character the pen is at.
seed_everything: 0

model:
  class_path: HandwritingTask
  init_args:
    num_layers: 3
    width: 64
    max_length: 1000
    max_text_length: 20
    rotary: true
    optimizer: muon
    weight_decay: 0.05

data:
  class_path: HandwritingDataModule
  init_args:
    num_words: 1
    batch_size: 16
    train_size: 16000

trainer:
  devices: 1
  log_every_n_steps: 100
  num_sanity_val_steps: 0
  gradient_clip_val: 1.0

stages:
  - {name: steady, epochs: 2, lr: 0.006}
  - {name: settle, epochs: 4, lr: [0.006, 0]}
