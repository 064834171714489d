"""The arguments that several commands share."""

import math
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from scalesweep.sweeps.config import spec
from scalesweep.trainables.vocabulary.errors import InputError

Target = Annotated[
    list[str],
    typer.Argument(metavar="SWEEP", help=f"A sweep file, a study ({', '.join(spec.studies())}), or -- COMMAND."),
]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as 'grid.gpus=[1,2]'.")]
Results = Annotated[str, typer.Argument(metavar="DIR", help="A sweep's results.")]
Out = Annotated[str | None, typer.Option(metavar="DIR", help="A folder or s3:// URI. Default: results/NAME.")]
Device = Annotated[str, typer.Option(metavar="auto|cuda|cpu")]
Address = Annotated[str | None, typer.Option(metavar="RAY", help="A running cluster: auto or HOST:PORT.")]
Mlflow = Annotated[str | None, typer.Option(metavar="URI", help="Default: $MLFLOW_TRACKING_URI, or mlflow.db.")]
SideEffects = Annotated[
    bool, typer.Option("--side-effects", help="Let the script really write its files and log to its trackers.")
]
InPlace = Annotated[
    bool, typer.Option("--in-place", help="Without an overlay, let trials change your files, which are then put back.")
]
Epochs = Annotated[
    float | None, typer.Option(metavar="N", help="The real run's length, if the script does not show it.")
]
Steps = Annotated[int | None, typer.Option(metavar="N", help="The same, in optimizer steps.")]
Price = Annotated[float | None, typer.Option(metavar="PER_GPU_HOUR", help="Adds what the run costs.")]


def of_the_run(epochs: float | None, steps: int | None, price: float | None) -> dict[str, Any]:
    """Keys of a sweep file. Either length replaces the file's own."""
    for name, value in {"--epochs": epochs, "--steps": steps, "--price": price}.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} {value:g}: give a number above 0.")
    if epochs and steps:
        raise InputError("--epochs and --steps both give the run's length. Leave one out.")
    length = {"epochs": epochs, "steps": steps} if epochs or steps else {}
    return length | ({"price_per_gpu_hour": price} if price else {})


def load_sweep(
    words: list[str], assignments: list[str] | None, run: dict[str, Any] | None = None, **options: Any
) -> spec.Sweep:
    overrides = {key: value for key, value in options.items() if value} | (run or {})
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    files = words[: len(words) - len(command)]
    if len(files) > 1:
        raise InputError(f"Give one sweep, not {len(files)}. A command goes after --, as in: -- python train.py")
    if files:
        return spec.load(files[0], overrides | ({"command": command} if command else {}), assignments or [])
    name = next((Path(word).stem for word in command if word.endswith((".py", ".ipynb"))), Path(command[0]).name)
    return spec.load({"name": name, "command": command}, overrides, assignments or [])
