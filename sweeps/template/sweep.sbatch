#!/bin/bash
# Starts Ray in a Slurm allocation, and runs scalesweep on it. With scalesweep's environment active:
#
#   sbatch sweep.sbatch                              runs sweep.yaml
#   sbatch sweep.sbatch tune -- python train.py      or `run` or `links`, with any of their options
#   sbatch sweep.sbatch apply results/train --address auto -- python train.py
#
# Edit the lines below, or give sbatch the same options.
#SBATCH --job-name=scalesweep
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=1:00:00
set -euo pipefail
(($#)) || set -- run sweep.yaml

# Other users can reach the nodes, so Ray gets a password of its own.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
head_ip=$(python -c 'import ray; print(ray.util.get_node_ip_address())')
port=$((20000 + SLURM_JOB_ID % 10000))
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_ADDRESS=$head_ip:$port RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0

# Slurm ends these with the job. `ray stop` would also end your other jobs' Ray on the same node.
start='exec ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" --object-store-memory=268435456'
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --output="ray-$SLURM_JOB_ID.log" bash -c "
  if [[ \$SLURMD_NODENAME == $SLURMD_NODENAME ]]; then
    $start --head --node-ip-address=$head_ip --port=$port --include-dashboard=false --temp-dir=/tmp/ray-$SLURM_JOB_ID
  fi
  until (</dev/tcp/$head_ip/$port) 2>/dev/null; do sleep 1; done
  $start --address=$RAY_ADDRESS" &

timeout 300 python - <<'END' || { echo "Ray did not start on every node. See ray-$SLURM_JOB_ID.log." >&2; exit 1; }
import contextlib, os, time, ray

while not ray.is_initialized() or len(ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
    with contextlib.suppress(ConnectionError):
        ray.init(ignore_reinit_error=True, logging_level="critical")
END
scalesweep "$@"
