import os
import sys
import time
from pathlib import Path

from scalesweep.sweeps.head import arguments
from scalesweep.sweeps.head.jobs import Job

home, words = Path.home() / "scalesweep", sys.argv[1:]
jobs = home / "jobs" / Path.cwd().name
if words[:1] in (["watch"], ["stop"]):
    job = Job.latest(jobs) or sys.exit("Nothing has been submitted from this study.")
    if words[0] == "stop":
        job.interrupt()
    sys.exit(job.follow(interrupts=False))

os.environ.setdefault("RAY_ADDRESS", "auto")
os.environ.setdefault("MLFLOW_TRACKING_URI", "http://127.0.0.1:5000")
results = os.environ.setdefault("SCALESWEEP_RESULTS", str(home / "results"))  # outside what is synced to workers
(home / "results").mkdir(exist_ok=True)
words = arguments.on_head(words, results, str(home / "results"))
command = [sys.executable, "-P", "-m", "scalesweep.sweeps", *words]
if words[0] not in arguments.LONG or "--help" in arguments.own(words):
    os.execv(sys.executable, command)
copied = time.strftime("%d %b at %H:%M %Z", time.localtime(max(each.lstat().st_ctime for each in Path().iterdir())))
print(
    f"This runs the head's copy of your folder, last changed on {copied}. After an edit, `ray rsync-up cluster.yaml` "
    "first.\nIt goes on if you disconnect. Submit `watch` to see it again, or `stop` to end it.",
    flush=True,
)
sys.exit(Job.start(jobs, command).follow(interrupts=True))
