# Eight faster GPUs, slower epochs. For your own images: --set params.folder=/data/train
workload: inception
grid:
  gpus: [1, 2, 4, 8]
  batch_per_gpu: 32
  strategy: [dp, ddp]
  workers: [2, 8, 16]
  pin_memory: true
  precision: tf32
params:
  freeze: [false, true]
exclude:
  - {freeze: true, workers: [2, 8]}
measure: {max_seconds: 4, tolerance: 0.02}
