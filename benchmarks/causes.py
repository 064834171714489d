"""Is the line at fault found? python benchmarks/causes.py FOLDER [SCRIPT...] [--public]

FOLDER holds scripts that mark their fault `# cause`, and drop it when given --repaired. With --public it holds the
scripts of public_scripts.py instead, and their breakdowns are printed.
"""

import argparse
import contextlib
from pathlib import Path

import pandas as pd
from public_scripts import SCRIPTS, trial

from scalesweep.analysis.record.profiles import examine


def show(name, folder, arguments):
    with contextlib.chdir(folder):
        outcome = trial(arguments, {}, seconds=1, probe=True, profile=True)
    if not outcome.profiles or "probes_failed" in outcome.flags:
        print(name, outcome.status, outcome.error, outcome.log[-1500:], flush=True)
        return
    row = outcome.figures | {"point": "", "trial": "", "flags": ",".join(outcome.flags)}
    found = examine(row, outcome.profiles, pd.DataFrame(outcome.steps[0]))["metadata"]["scalesweep"]
    lines = pd.DataFrame(found["lines"])
    card = lines[lines["place"] == "card"]
    print(
        f"{name}: a {row['step_ms']:.3g} ms step; the breakdown sums to {lines['share'].sum():.1%}, of which kernels "
        f"{card['share'].sum():.0%}; it added {row['profile_s']:.1f} s. {row['flags']}"
    )
    for each in found["findings"]:
        gain = each["gain"] and f"{each['gain']:.1f}x {'measured' if each['gain_measured'] else 'without it'}"
        print(f"  {each['kind']} {each['share']:.0%}, {gain}, at {each['file']}:{each['line']}: {each['code']}")
        print(f"    {each['call'] or ''} {each['detail'] or ''}")
    for by in ("part", "module", "call") if len(card) else ():
        print(f"  kernels by {by}:", card.groupby(by)["share"].sum().nlargest(4).round(2).to_dict(), flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=lambda text: Path(text).absolute())
parser.add_argument("scripts", nargs="*")
parser.add_argument("--public", action="store_true")
options = parser.parse_intermixed_args()
if options.public:
    for name in options.scripts or SCRIPTS:
        show(name, options.folder / SCRIPTS[name].folder, SCRIPTS[name].arguments())
else:
    for name in options.scripts or sorted({path.stem for path in options.folder.glob("*.py")} - {"common"}):
        show(name, options.folder, f"{name}.py")
        if "# cause" in (options.folder / f"{name}.py").read_text():
            show(f"{name}, repaired", options.folder, f"{name}.py --repaired")
