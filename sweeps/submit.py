"""Runs scalesweep on the cluster's head: ray submit cluster.yaml submit.py -- COMMAND [ARGUMENT]...

`ray submit` copies this one file. The rest of its folder arrives with `ray up` or `ray rsync-up`. Both keep a file's
time, by which this one tells its own study from those of colleagues.
"""

import os
import sys
from pathlib import Path


def study(home: Path) -> Path:
    me, folders = Path(__file__), [each for each in (home / "study", *home.glob("studies/*")) if each.is_dir()]
    copies = {each: folder for folder in folders for each in (folder / me.name, folder / "sweeps" / me.name)}
    copies = {each: folder for each, folder in copies.items() if each.exists()}
    for copy, folder in copies.items():
        if copy.stat().st_mtime_ns == me.stat().st_mtime_ns:
            return folder
    if len(folders) == 1 and not copies:
        return folders[0]
    sys.exit(
        "The head has no copy of your folder as it is now. Run `ray rsync-up cluster.yaml` in it. If colleagues share "
        "this login, first give it a name of its own in cluster.yaml: ~/scalesweep/studies/NAME."
    )


if __name__ == "__main__":
    os.chdir(study(Path.home() / "scalesweep"))
    os.execv(sys.executable, [sys.executable, "-P", "-m", "scalesweep.sweeps.head", *sys.argv[1:]])
