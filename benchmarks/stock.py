"""What users would wire together themselves: plain loops under stock Tune, with MLflowLoggerCallback."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import ray
from loops import DEVICE, plain_loop
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback


def start_ray():
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    return ray.init(include_dashboard=False, log_to_driver=False, object_store_memory=2**28)


def trial(config):
    tune.report({"samples_per_s": plain_loop(**config["job"]), "ended": time.time()})


def stock_tune(jobs):
    """Seconds for each job after the first, which bears Tune's and MLflow's start-up."""
    whole_node = {"cpu": ray.cluster_resources()["CPU"], "gpu": int(DEVICE == "cuda")}
    with tempfile.TemporaryDirectory() as scratch:
        logger = MLflowLoggerCallback(f"sqlite:///{scratch}/mlflow.db", experiment_name="stock")
        results = tune.Tuner(
            tune.with_resources(trial, whole_node),
            param_space={"job": tune.grid_search(jobs)},
            tune_config=tune.TuneConfig(max_concurrent_trials=1),  # keeps them in order
            run_config=tune.RunConfig(storage_path=scratch, verbose=0, callbacks=[logger]),
        ).fit()
    return np.diff(sorted(result.metrics["ended"] for result in results))
