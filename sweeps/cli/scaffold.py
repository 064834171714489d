"""`scalesweep init`: a study folder that runs at once, here or on a cluster."""

import importlib.metadata
import re
import tempfile
import uuid
from pathlib import Path

from wheel.wheelfile import WheelFile

from scalesweep import analysis, sweeps, trainables
from scalesweep.trainables.vocabulary.errors import InputError

_FOLDERS = {package.__name__: Path(str(package.__file__)).parent for package in (analysis, sweeps, trainables)}


def scaffold(folder: Path) -> list[tuple[Path, bool]]:
    """Each file, and whether it was written: one that exists is left alone."""
    here, version = _FOLDERS[sweeps.__name__], importlib.metadata.version("scalesweep")
    wheel = f"scalesweep-{version}-py3-none-any.whl"
    cluster = (here / "template/cluster.yaml").read_text().replace("sweeps/submit.py", "submit.py")
    # On the machines it gets a folder of its own, since colleagues may share the login.
    name = re.sub(r"[^a-z0-9]+", "-", f"{folder.resolve().name.lower()} {uuid.uuid4().hex[:6]}").lstrip("-")
    files = {
        "sweep.yaml": (here / "template/sweep.yaml").read_bytes(),
        "workload.py": (_FOLDERS[trainables.__name__] / "workloads/small_cnn.py").read_bytes(),
        "cluster.yaml": cluster.replace("~/scalesweep/study", f"~/scalesweep/studies/{name}").encode(),
        "sweep.sbatch": (here / "template/sweep.sbatch").read_bytes(),
        "submit.py": (here / "submit.py").read_bytes(),
        "example.py": (_FOLDERS[analysis.__name__] / "example.py").read_bytes(),
        f".scalesweep/{wheel}": _wheel(wheel, version),
    }
    done = []
    for name, content in files.items():
        path = folder / name
        try:
            if new := not (path.exists() or path.is_symlink()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}. Give another folder.") from None
        done.append((path, new))
    return done


def _wheel(name: str, version: str) -> bytes:
    """This installation, packed, so that the cluster's machines get exactly it and need no index to find it."""
    files = {
        f"{package.replace('.', '/')}/{path.relative_to(folder)}": path.read_bytes()
        for package, folder in _FOLDERS.items()
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".py", ".yaml", ".j2", ".sbatch")
    }
    info = f"scalesweep-{version}.dist-info"
    installed = next(each for each in importlib.metadata.distributions(name="scalesweep") if each.read_text("METADATA"))
    files |= {f"{info}/{name}": str(installed.read_text(name)).encode() for name in ("METADATA", "entry_points.txt")}
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: scalesweep\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    with tempfile.TemporaryDirectory() as scratch:
        with WheelFile(path := Path(scratch, name), "w") as wheel:
            for member, content in files.items():
                wheel.writestr(member, content)
        return path.read_bytes()
