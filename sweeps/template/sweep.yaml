# scalesweep plan sweep.yaml    lists the points
# scalesweep run sweep.yaml     measures them; run it again after adding values, and only those are measured
name: my-study

# A function that returns a Workload. To sweep a script as it is, replace this line and `params` with:
#   command: python train.py --batch-size {batch_per_gpu}
workload: workload.py:build

grid:                            # a value or a list; an axis left out stays at PyTorch's default
  gpus: [1, 2]                   # counts that the cluster lacks are skipped
  batch_per_gpu: [16, 64]        # weak scaling; use global_batch, or both, for strong scaling
  workers: [0, 2]
  # cudnn_benchmark: [false, true]
  # precision: [fp32, tf32, fp16, bf16]

params:                          # arguments of build(); a list is an axis too
  size: 48

exclude:
  - {gpus: 2, workers: 2}

repeats: 3                       # separate processes, which give the intervals
measure: {min_seconds: 1, max_seconds: 2, tolerance: 0.03}   # brief, for a first look; the defaults are 2, 30, 0.01
# price_per_gpu_hour: 2.50
