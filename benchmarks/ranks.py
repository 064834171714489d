"""Does one CPU rank, with measured links, predict two? python benchmarks/ranks.py OUT"""

import subprocess
import sys
from pathlib import Path

from scalesweep.analysis import predict
from scalesweep.sweeps import run

out, script = Path(sys.argv[1]).absolute(), Path(__file__).absolute().parent / "scripts/bound_by.py"
out.mkdir(exist_ok=True)
subprocess.run(
    [sys.executable, "-m", "scalesweep.sweeps", "links", "--device=cpu", f"--out={out}/links.json"], check=True
)
for job in ("communication", "compute", "loader"):
    sweep = {"name": job, "command": f"python {script} {job}", "grid": {"gpus": [1, 2], "threads": 1}}
    summary = run(
        sweep | {"repeats": 4, "measure": {"max_seconds": 3}}, out / job, device="cpu", mlflow=f"{out}/mlflow.db"
    )
    one, two = (summary[summary["gpus"] == count] for count in (1, 2))
    found, truth = predict(one, [2], links=out / "links.json").iloc[0], two.iloc[0]
    print(
        f"{job}: one rank {one['samples_per_s'].iloc[0]:.4g}; two predicted {found['samples_per_s']:.4g} "
        f"({found['limit']}), measured {truth['samples_per_s']:.4g} ({truth['bottleneck']}): "
        f"{found['samples_per_s'] / truth['samples_per_s'] - 1:+.1%}",
        flush=True,
    )
