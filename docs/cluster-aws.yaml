# An autoscaling cluster on AWS: a head without GPUs, and up to two 4-GPU workers that exist only while needed.
# Checked against Ray's schema, but never run. It needs boto3, AWS credentials, an image of your region, and a
# bucket, which holds the dataset and the results, so that `ray down` loses neither. Replace each REPLACE.
cluster_name: scalesweep
max_workers: 2
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image ami-REPLACE  # Ubuntu with the NVIDIA driver, the AWS CLI and Python 3.11 or later
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 0
    max_workers: 2
    # The sweep reads these to know what fits before any worker is up.
    resources: {CPU: 48, GPU: 4, "accelerator_type:A10G": 1}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      # Ray makes this role, with access to S3, but gives it only to the head.
      IamInstanceProfile: {Name: ray-autoscaler-v1}

auth_mode: token

# This folder, less what git ignores. The dataset comes from the bucket instead.
file_mounts:
  ~/scalesweep/study: .
rsync_filter: [.gitignore]
rsync_exclude: [.git, .venv, __pycache__, /data, /results, /mlruns, /mlflow.db]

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

head_setup_commands:
  - grep -qs SCALESWEEP_RESULTS ~/.bashrc || echo 'export SCALESWEEP_RESULTS=s3://REPLACE/results' >>~/.bashrc

worker_setup_commands:
  - aws s3 sync --only-show-errors s3://REPLACE/data ~/scalesweep/study/data

head_start_ray_commands:
  - ray stop
  - >-
    RAY_worker_niceness=0 ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats --object-store-memory=268435456
  # MLflow has no login, so it listens on loopback only. Reach it with: ray attach cluster.yaml -p 5000
  - >-
    cd ~/scalesweep && MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
    nohup setsid -f flock -n mlflow.lock mlflow server --host 127.0.0.1 --port 5000 --workers 1
    --backend-store-uri sqlite:///mlflow.db </dev/null >>mlflow.log 2>&1 &&
    { timeout 120 bash -c 'until </dev/tcp/127.0.0.1/5000; do sleep 1; done' 2>/dev/null || ! tail mlflow.log; }

worker_start_ray_commands:
  - ray stop
  - RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=268435456
