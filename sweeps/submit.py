"""Runs a sweep on the cluster's head: ray submit cluster.yaml submit.py -- [tune|links] SWEEP [OPTION]...

`ray submit` copies this one file. The rest arrived with `ray up`, in the folders that cluster.yaml names.
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    home = Path.home() / "scalesweep"
    if not (home / "study").is_dir():
        sys.exit(f"{home / 'study'} is missing. Run `ray up cluster.yaml` first, from the folder that holds it.")
    os.chdir(home / "study")
    os.environ.setdefault("RAY_ADDRESS", "auto")
    os.environ.setdefault("MLFLOW_TRACKING_URI", "http://127.0.0.1:5000")
    os.environ.setdefault("SCALESWEEP_RESULTS", str(home / "results"))  # outside the folder that is synced to workers
    verb = [] if sys.argv[1:2] in (["tune"], ["links"]) else ["run"]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "scalesweep.sweeps", *verb, *sys.argv[1:]])
