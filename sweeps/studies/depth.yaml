# The newer card is slower. Run this on both machines, then: scalesweep compare OLD NEW
workload: depth
grid:
  gpus: [1, 2, 4, 8]
  global_batch: 24
  workers: 4
  precision: [fp16, tf32]
  sync_batchnorm: [true, false]
  cudnn_benchmark: [false, true]
params:
  deformable: [true, false]
exclude:
  - {precision: tf32, cudnn_benchmark: true}
measure: {max_seconds: 4}
