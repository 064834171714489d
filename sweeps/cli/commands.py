"""The command line. Heavy imports wait until the input has been checked."""

import contextlib
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from scalesweep.sweeps.cli import terminal
from scalesweep.sweeps.config import freedom, grid, spec, values
from scalesweep.vocabulary.axes import AXES, PARAM, spell
from scalesweep.vocabulary.errors import InputError, SweepError
from scalesweep.vocabulary.secrets import masked

app = typer.Typer(
    help="Find the fastest settings for a PyTorch training job, how it scales, and what holds it back.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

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
_PLANNED_ROWS = 200
# The least and the most seconds.
_SWEEP_START, _WORKLOAD_START, _SCRIPT_START, _DIAGNOSIS = (15, 60), (1, 6), (4, 20), (2, 5)


def _load(words: list[str], assignments: list[str] | None, **options: Any) -> spec.Sweep:
    overrides = {key: value for key, value in options.items() if value}
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    files = words[: len(words) - len(command)]
    if len(files) > 1:
        raise InputError(f"Give one sweep, not {len(files)}. A command goes after --, as in: -- python train.py")
    if files:
        return spec.load(files[0], overrides | ({"command": command} if command else {}), assignments or [])
    name = next((Path(word).stem for word in command if word.endswith((".py", ".ipynb"))), Path(command[0]).name)
    return spec.load({"name": name, "command": command}, overrides, assignments or [])


@app.command()
def tune(
    sweep: Target,
    out: Out = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 90s or 1h. Default: 5m.")] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="batch|length|order", help="A change that alters what is learned.")
    ] = None,
    assignments: Set = None,
    device: Device = "auto",
    address: Address = None,
    mlflow: Mlflow = None,
    side_effects: SideEffects = False,
) -> None:
    """Make a training faster, verify its loss, and prove the gain."""
    seconds = None if budget is None else freedom.seconds(budget)
    loaded = _load(sweep, assignments, side_effects=side_effects, allow=allow, budget_seconds=seconds)
    _execute(freedom.for_tuning(loaded), out, device, address, mlflow)


@app.command()
def apply(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The results of `tune`.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="Such as: -- python train.py")],
) -> None:
    """Run the real training with the recipe that `tune` found."""
    from scalesweep.sweeps import applying

    applying.apply(folder, command)


@app.command()
def run(
    sweep: Target,
    out: Out = None,
    assignments: Set = None,
    device: Device = "auto",
    address: Address = None,
    mlflow: Mlflow = None,
    side_effects: SideEffects = False,
) -> None:
    """Run what is missing of a sweep, and print the answer."""
    _execute(_load(sweep, assignments, side_effects=side_effects), out, device, address, mlflow)


def _leave_job_folder() -> None:
    """A Ray job's folder is temporary, and results must outlast it."""
    if "working_dir_files" in Path.cwd().parts:
        (home := Path.home() / "scalesweep").mkdir(exist_ok=True)
        os.chdir(home)


def _execute(loaded: spec.Sweep, out: str | None, device: str, address: str | None, mlflow: str | None) -> None:
    _leave_job_folder()
    try:
        from scalesweep.sweeps.runner import execute

        result = execute(loaded, out, device, address, mlflow)
    except KeyboardInterrupt:
        terminal.say("Interrupted. Finished trials are kept; the same command runs the rest.", error=True)
        raise typer.Exit(130) from None
    terminal.result(result)
    raise typer.Exit(int(result.failed))


@app.command()
def plan(sweep: Target, assignments: Set = None) -> None:
    """List the points and trials of a sweep. Starts nothing."""
    loaded = _load(sweep, assignments)
    points, names = loaded.points, grid.swept(loaded.points) or ["gpus", "batch_per_gpu"]
    conflicts = [point.conflict() for point in points]
    rows: list[list[Any]] = [
        [
            *(spell(masked(name, point.settings[name])) for name in names),
            point.scaling,
            f"skipped: {why}" if why else "",
        ]
        for point, why in zip(points[:_PLANNED_ROWS], conflicts, strict=False)
    ]
    terminal.table([*(name.removeprefix(PARAM) for name in names), "scaling", ""], rows)
    if len(points) > _PLANNED_ROWS:
        terminal.say(f"... and {len(points) - _PLANNED_ROWS:,} more")
    trials, measure = conflicts.count(None) * loaded.repeats, loaded.measure
    start = _SCRIPT_START if loaded.target.command else _WORKLOAD_START
    diagnosed = conflicts.count(None) if loaded.diagnose else 0
    least, most = (
        (_SWEEP_START[end] + trials * (window + start[end]) + diagnosed * _DIAGNOSIS[end]) / 60
        for end, window in enumerate((measure.min_seconds, measure.max_seconds))
    )
    terminal.say(f"\n{loaded.name}: {len(points):,} points, {trials:,} trials ({loaded.repeats} repeats).")
    terminal.say(
        f"About {least:,.1f} to {most:,.1f} minutes on one node, allowing {start[0]} to {start[1]} s to start each "
        "trial. Compiling, or reading a large dataset, adds to that. Points that the cluster cannot hold are skipped."
    )
    if loaded.search == "best":
        terminal.say("That is for the full grid. `search: best` runs a part of it, and the larger the grid the less.")
    if sought := sum(point.settings["batch_per_gpu"] == grid.MAX for point in points):
        terminal.say(f"Finding {sought} largest batches adds up to about {15 * sought} short trials.")


@app.command()
def report(
    folder: Results,
    mlflow: Annotated[str | None, typer.Option(metavar="URI", help="Also fill this MLflow store.")] = None,
) -> None:
    """Print the answer and write report.html, from Parquet alone."""
    from scalesweep.analysis.record.folder import Folder
    from scalesweep.analysis.record.store import Store
    from scalesweep.sweeps.tracking import lock
    from scalesweep.sweeps.tracking import tracker as tracking
    from scalesweep.sweeps.tracking.publish import publish

    uri, place = mlflow and tracking.resolve(mlflow), Folder(folder)
    Store.check(place)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock.hold(place))
        except lock.Unwritable:
            if uri:
                raise InputError(f"{place} cannot be written, and --mlflow notes its runs there. Use a copy.") from None
            terminal.result(publish(Store.open(place), None, save=False))
            return
        store, tracker = Store.open(place), None
        if uri:
            tracker = stack.enter_context(contextlib.closing(tracking.Tracker(uri)))
            tracker.follow(place.uri)
        terminal.result(publish(store, tracker))
    raise typer.Exit(int(bool(tracker and tracker.error)))


@app.command()
def compare(
    a: Results,
    b: Results,
    fail_below: Annotated[
        float | None,
        typer.Option(metavar="RATIO", min=0, help="Exit 1 if a point's second/first is surely below this."),
    ] = None,
    fail_on_lines: Annotated[bool, typer.Option("--fail-on-lines", help="Exit 1 if a line got slower.")] = False,
) -> None:
    """Set two sweeps side by side: two cards, hosts, torch versions or commits."""
    from scalesweep.analysis import load
    from scalesweep.analysis.record import profiles
    from scalesweep.analysis.record.folder import Folder
    from scalesweep.analysis.record.store import Store
    from scalesweep.analysis.report import findings, tables
    from scalesweep.analysis.stats import comparison

    first, second = load(a), load(b)
    compared = comparison.compare(first, second)
    failing = compared[:0] if fail_below is None else comparison.failing(compared, fail_below)
    lines = {folder: profiles.gather(Store.open(Folder(folder)))[1].to_pandas() for folder in (a, b)}
    for folder in (a, b):
        if fail_on_lines and lines[folder].empty:
            raise InputError(f"{folder} holds no lines. Run it into a new folder, with `diagnose: true`.")
    slower = comparison.slower_lines(compared, lines[a], lines[b])
    terminal.say(f"A: {a}\nB: {b}\n{comparison.conclusion(compared)}\n")
    terminal.frame(tables.matched(compared), _PLANNED_ROWS)
    terminal.say()
    if len(slower):
        terminal.frame(findings.slower(slower), _PLANNED_ROWS)
        terminal.say()
    if len(differences := comparison.differences(first, second)):
        terminal.frame(differences)
    else:
        terminal.say("The recorded environments are the same.")
    for settings in failing["settings"]:
        terminal.say(f"Below {fail_below}: {settings}", error=True)
    raise typer.Exit(int(len(failing) > 0 or (fail_on_lines and len(slower) > 0)))


@app.command()
def predict(
    folder: Results,
    gpus: Annotated[str, typer.Option(metavar="2,4,8", help="The counts to predict.")] = "2,4,8",
    gpus_per_node: Annotated[int | None, typer.Option(metavar="N", min=1, help="Default: the links', or 8.")] = None,
    cores_per_node: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Default: the links', or the sweep's own.")
    ] = None,
    links: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FILE", help="From `links`; or nvlink, pcie, infiniband, ethernet. Join two by +."
        ),
    ] = None,
) -> None:
    """Say how a sweep's fastest one-GPU point will scale, before the GPUs are rented."""
    counts = values.of_axis(AXES["gpus"], gpus.strip("[] ").split(","), "--gpus")

    from scalesweep.analysis import load
    from scalesweep.analysis.record.folder import Folder
    from scalesweep.analysis.record.store import Store
    from scalesweep.analysis.report import forecast
    from scalesweep.analysis.scale import prediction

    price = Store.open(Folder(folder)).manifest.price_per_gpu_hour
    model, rows = prediction.forecast(load(folder), counts, price, gpus_per_node, links, cores_per_node)
    terminal.sentences(forecast.sentences(model, rows))
    terminal.say()
    terminal.frame(forecast.table(rows, model.base["device"]))


@app.command()
def links(
    out: Annotated[Path, typer.Option(metavar="FILE")] = Path("links.json"),
    device: Device = "auto",
    address: Address = None,
) -> None:
    """Time all-reduce within and between a cluster's nodes, for `predict`."""
    from scalesweep.analysis.report import digits
    from scalesweep.sweeps.ray.links import measure

    _leave_job_folder()
    out = out.expanduser().absolute()
    if out.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
        raise InputError(f"{out} cannot be written. Give --out a file in a folder that exists.")
    found = measure(address, device, lambda text: terminal.say(text, error=True))
    out.write_text(found.model_dump_json(indent=2) + "\n")
    for place, link in {"Within a node": found.within, "Between nodes": found.between}.items():
        if link:
            rates = ", ".join(
                f"{digits.number(rate / 1e9)} at {size >> 20} MiB" for size, rate in link.bytes_per_s.items()
            )
            terminal.say(f"{place}: {digits.number(1e6 * link.latency_s)} microseconds a hop; GB/s: {rates}.")
    terminal.say("\n".join(found.slow_pairs) or "No pair is much slower than the others.")
    terminal.say(f"\nNext: scalesweep predict DIR --links {shlex.quote(str(out))}")


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Write a study folder that runs at once. Overwrites nothing."""
    from scalesweep.sweeps.cli.scaffold import scaffold

    for path, written in scaffold(folder):
        terminal.say(f"{'wrote' if written else 'kept '} {path}")
    terminal.say(f"\nNext: scalesweep run {folder / 'sweep.yaml'}")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="scalesweep")
    except (InputError, SweepError) as error:
        terminal.say(f"error: {error}", error=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
