# Four GPUs at 40% utilisation: a loader, one pinned tensor, and a dataset sharded over the cards.
workload: resident
grid:
  gpus: [1, 2, 4, 8]
  global_batch: 128
  strategy: [dp, ddp]
  data: [pinned, loader, device]
  workers: [0, 4]
  precision: fp16
measure: {max_seconds: 4, tolerance: 0.02}
