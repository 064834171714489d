# A K80 beats a P6000: how much of this step is the GPU's at all?
workload: small-cnn
grid:
  gpus: [1, 2]
  batch_per_gpu: 64
  data: [loader, pinned, device]
  workers: [0, 8]
  persistent_workers: [false, true]
  read_loss: [true, false]
  cudnn_benchmark: [false, true]
  precision: tf32
exclude:  # the reporter changed these two together; they are told apart where the loader does not hide them
  - {data: [loader, pinned], read_loss: true, cudnn_benchmark: true}
  - {data: [loader, pinned], read_loss: false, cudnn_benchmark: false}
measure: {min_seconds: 1, max_seconds: 2, tolerance: 0.02}
