"""What each flag says about a figure, and what to do about it."""

import re
from typing import Any

import pandas as pd

SEARCH, FIT, VERIFY = "search", "fit", "verify"  # the kinds of trial that only serve to choose
DISTURBED = "disturbed"
SLOWER = "The search tried it, and chose another point."
FLAGS = {
    "unsteady": "The rate still moved by enough to change the answer. Run again with --set measure.max_seconds=60.",
    "single_repeat": "One repeat gives no interval. Run again with --set repeats=3.",
    "some_repeats_failed": "Some repeats gave no figure. Read their rows in trials.parquet.",
    "mixed_versions": "The repeats ran on different torch or driver versions. Run the sweep into a new folder.",
    "nonfinite_loss": "The loss was not finite, so the point cannot win. Lower the learning rate or avoid fp16.",
    "skipped_steps": "The gradient scaler skipped over a tenth of the steps, which looks fast. Try bf16.",
    DISTURBED: "Other processes took the cores, so the rate may be too low. The same command measures it anew.",
    "superlinear": "It gained more than its added GPUs can explain, so the smaller point was held back by something "
    "else. Run again with a new --out.",
    "card_busy": "Another process was on the card. When it is free, run again with a new --out.",
    "shared_card": "Ranks shared a card. That tests the code path, and the timing means nothing. Use more cards.",
    "throttled": "The card slowed itself down. Check its cooling and power supply.",
    "packed": "Other trials could run on the node. To rule that out, run again with --set pack=false and a new --out.",
    "workers_exceed_cores": "There were more loader workers than cores, which pays only while they mostly wait.",
    "ranks_exceed_cores": "There were more ranks than cores. Use fewer.",
    "unused_parameters": "DDP had to search for unused parameters at each step. Freeze or remove them.",
    "memory_growing": "Memory rose steadily. Look for tensors kept from step to step.",
    "straggler": "One rank keeps the others waiting. Check the card and data of `straggler_rank`.",
    "same_batches": "Ranks trained on the same batches, whose samples count once. Give the loader a "
    "DistributedSampler, or each rank a seed of its own.",
    "slow_host": "Some repeats ran on a host that is slower than its peers. The column `slow_host` names it.",
    "restart_estimated": "No epoch ended in time, so its restart is costed from the first. Run again with "
    "--set measure.max_seconds=120.",
    "short_script": "The script ended before a full window, so it was timed again in a shorter one."
    " Give it more epochs or steps.",
    SEARCH: "A brief look of `search: best`, which luck may have inflated. Run again to finish the search.",
    FIT: "A few steps, to see whether the batch trains. Put that batch in the grid for a figure.",
    VERIFY: "A few seeded steps, to record the loss. They give no rate.",
    "workers_share_seed": "Loader workers draw the same random numbers. Give each its own seed in `worker_init_fn`.",
    "recompiles": "The model was compiled again at each of its first steps. Look for a Python value that it reads and "
    "that keeps changing, or leave `compile` out.",
    "cut_short": "The search ended the trial early, as slower. For a firm figure, run again with --set search=grid.",
    "probes_failed": "The figure stands, but the diagnosis did not finish. Read the trial's log.",
    "long_pause": "Validation or other work that comes now and then took too long to time, so the run's time leaves "
    "it out. A larger --budget and measure.timeout_seconds allow more.",
    "dataset_changes": "The script changes its dataset in each epoch, so no cache would last. A rate with `cache` is "
    "that of one epoch.",
    "not_sampled": "py-spy could not read the process, so no line's share is known. The trial's log says why. In a "
    "container, add the capability SYS_PTRACE.",
    "wrapped_in_ddp": "The script is a single process, so each GPU ran a copy, with its model in DDP and its loader "
    "sharded. Make the same change to get this rate.",
    "skipped_batches": "The script gave up some batches, as after running out of memory. They are not counted. "
    "Try a smaller batch.",
    "no_overlay": "Under --in-place, the script's files were changed and then put back from copies. Check any that "
    "another program or a C library writes.",
    "watched": "The script's batches were not replayed, so transfer and communication are not known. "
    "Run the sweep into a new folder.",
    "no_effect": "The setting named changes nothing on this device or model. Leave it out.",
}
_UNSOUND = "nonfinite_loss|skipped_steps|shared_card"


def has(row: Any, flag: str) -> bool:
    return flag in row["flags"].split(",")


def is_sound(row: Any) -> bool:
    return not re.search(_UNSOUND, row["flags"])


def sound(summary: pd.DataFrame) -> pd.DataFrame:
    """The points whose figure is one to choose by."""
    return summary[(summary["status"] == "ok") & ~summary["flags"].str.contains(_UNSOUND)]


def explain(summary: pd.DataFrame) -> list[str]:
    raised = summary["flags"].str.split(",").explode()
    counts = raised[raised != ""].value_counts()
    return [
        f"{flag} ({count} of {len(summary)} points): {FLAGS.get(str(flag).partition(':')[0], '')}"
        for flag, count in counts.items()
    ]
