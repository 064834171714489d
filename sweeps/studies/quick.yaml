# A first sweep, small enough for two CPU cores.
workload: small-cnn
grid:
  gpus: [1, 2]
  batch_per_gpu: [16, 64]
  workers: [0, 2]
params: {samples: 512, size: 48}
exclude:
  - {gpus: 2, workers: 2}
measure: {min_seconds: 1, max_seconds: 1.5, tolerance: 0.05}
