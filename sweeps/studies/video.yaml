# Is a 2x speed-up at the same global batch real? Strong and weak scaling side by side, at each precision.
workload: video
grid:
  gpus: [1, 2, 4, 8]
  global_batch: 16
  batch_per_gpu: 16
  workers: 12
  precision: [tf32, fp16]
  strategy: [dp, ddp]
measure: {min_seconds: 3, max_seconds: 10}
