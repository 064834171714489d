# ResNet-50 on JPEG files over the five main axes. For your own images: --set params.folder=/data/train
workload: resnet50
grid:
  gpus: [1, 2, 4, 8]
  batch_per_gpu: [64, 128, 1024]
  workers: [4, 12]
  precision: [fp32, bf16]
  cudnn_benchmark: [false, true]
exclude:  # to stay within ten minutes on one GPU
  - {batch_per_gpu: [64, 1024], workers: 4}
  - {batch_per_gpu: [64, 1024], cudnn_benchmark: true}
  - {batch_per_gpu: 1024, precision: bf16}
  - {workers: 4, cudnn_benchmark: true}
measure: {max_seconds: 4, tolerance: 0.02}
