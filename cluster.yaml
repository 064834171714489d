# Machines that you reach by SSH. Edit the addresses and the login, then, from this folder:
#
#   ray up -y cluster.yaml
#   ray rsync-up cluster.yaml && ray submit cluster.yaml sweeps/submit.py -- SWEEP
#   ray rsync-down cluster.yaml '~/scalesweep/results/' results/
#
# Each machine needs rsync, its NVIDIA driver, and the same Python, 3.11 or later, as `python3`.
cluster_name: scalesweep

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]  # [] for a single machine

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519  # Ray copies it to the head, which logs in to the workers

auth_mode: token

# This folder, less what git ignores. Have git ignore a large dataset, and put it on each machine yourself.
file_mounts:
  ~/scalesweep/study: .
rsync_filter: [.gitignore]
rsync_exclude: [.git, .venv, __pycache__, /results, /mlruns, /mlflow.db]

setup_commands:
  - test -x ~/scalesweep/venv/bin/pip || python3 -m venv ~/scalesweep/venv
  # The project is this folder, or the wheel that `scalesweep init` left in it.
  - >-
    cd ~/scalesweep/study && project=$(ls -t .scalesweep/*.whl 2>/dev/null | head -n 1) &&
    ~/scalesweep/venv/bin/pip install -q "${project:-.}" &&
    ~/scalesweep/venv/bin/pip install -q --no-deps --force-reinstall "${project:-.}"
  - cd ~/scalesweep/study && { test ! -f requirements.txt || ~/scalesweep/venv/bin/pip install -q -r requirements.txt; }
  # Ray's own commands look for `python` and `ray` on the PATH.
  - grep -qs scalesweep/venv ~/.bashrc || echo 'export PATH=~/scalesweep/venv/bin:$PATH' >>~/.bashrc

head_start_ray_commands:
  - ray stop
  # Autoscaler v2 never starts the local provider's workers.
  - >-
    RAY_enable_autoscaler_v2=0 RAY_worker_niceness=0 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats --object-store-memory=268435456
  # MLflow has no login, so it listens on loopback only. Reach it with: ray attach cluster.yaml -p 5000
  - >-
    cd ~/scalesweep && MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
    nohup setsid -f flock -n mlflow.lock mlflow server --host 127.0.0.1 --port 5000 --workers 1
    --backend-store-uri sqlite:///mlflow.db </dev/null >>mlflow.log 2>&1 &&
    { timeout 120 bash -c 'until </dev/tcp/127.0.0.1/5000; do sleep 1; done' 2>/dev/null || ! tail mlflow.log; }

worker_start_ray_commands:
  - ray stop
  - RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=268435456
