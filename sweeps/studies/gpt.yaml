# A language model the size of GPT-2 small, in tokens/s.
workload: gpt
grid:
  gpus: [1, 2, 4, 8]
  batch_per_gpu: [8, 32]
  strategy: [ddp, fsdp]
  precision: [tf32, bf16]
measure: {max_seconds: 5}
