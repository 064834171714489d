"""A trial leaves the user's files and trackers as they were."""

import contextlib
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from scalesweep.trainables.process import bytecode, mounts
from scalesweep.trainables.process.node import Node
from support import said

MESSY = """
    import shutil
    say(resumed=Path("out/last.pt").exists(), old=Path("ckpt.pt").read_text())
    Path("out").mkdir(exist_ok=True)
    torch.save(Net().state_dict(), "out/last.pt")
    torch.save(Net().state_dict(), "ckpt.pt")
    with open("log.txt", "a") as log:
        log.write("junk")
    os.rename("notes.txt", "notes.bak")
    shutil.rmtree("old")
    Path("../beside.txt").write_text("junk")
    say(size=Path("ckpt.pt").stat().st_size)
    train()
    """
DOWNLOADS = """
    fresh = not Path("data/set.bin").exists()
    if fresh:
        Path("data").mkdir()
        Path("data/set.bin").write_bytes(b"samples")
    say(fresh=fresh, data=Path("data/set.bin").read_text())

    def batches():
        for batch in loader():
            yield batch
            say(resumed=Path("data/last.pt").exists())
            torch.save(Net().state_dict(), "data/last.pt")

    train(batches=batches())
    """


@pytest.fixture(scope="module")
def node_without_overlays():
    """No overlay can keep its layers in a folder whose file system is an overlay."""
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        for name in ("lower", "upper", "work", "tmp"):
            Path(scratch, name).mkdir()
        mount = f"mount -t overlay none -o lowerdir={scratch}/lower,upperdir={scratch}/upper,workdir={scratch}/work"
        wrapper = Path(scratch, "python")
        wrapper.write_text(
            "#!/bin/sh\n"
            f"""exec unshare -Urm sh -c '{mount} {scratch}/tmp && TMPDIR={scratch}/tmp exec "$0" "$@"' """
            f'{sys.executable} "$@"\n'
        )
        wrapper.chmod(0o755)
        with patch.context() as briefly:
            briefly.setattr(sys, "executable", str(wrapper))
            found, warm = mounts.protection(Path.cwd()), Node()
        assert "overlay cannot be mounted" in found.lack
        yield warm
        warm.close()


@pytest.fixture(params=["overlay", "copies"])
def either(request):
    if request.param == "overlay":
        return {}
    return {"on": request.getfixturevalue("node_without_overlays"), "job": {"in_place": True}}


@pytest.fixture
def tmp_path(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "old").mkdir()
    for name in ("ckpt.pt", "log.txt", "notes.txt", "old/run.txt", "../beside.txt"):
        (folder / name).write_text("mine")
    return folder


def contents(folder):
    files = (path for path in folder.parent.rglob("*") if path.suffix not in (".py", ".pyc"))
    return {path: path.is_file() and path.read_bytes() for path in files if path.name != "__pycache__"}


def test_what_existed_is_unchanged_and_no_trial_resumes_from_another(script, tmp_path, either):
    before = contents(tmp_path)
    for _ in range(2):
        outcome = script(MESSY, **either)
        assert outcome.status == "ok" and ("no_overlay" in outcome.flags) == bool(either)
        assert said(outcome)[0] == {"resumed": False, "old": "mine"} and said(outcome)[1]["size"] > 100
        assert contents(tmp_path) == before


def test_a_patched_script_finds_its_surroundings_and_changes_nothing(script, tmp_path, either):
    before = contents(tmp_path)
    code = """from parts import *
say(old=Path("old/run.txt").read_text(), beside=Path("../beside.txt").read_text(), new=Path("new.json").read_text())
for name in ("log.txt", "old/run.txt", "../beside.txt"):
    Path(name).write_text("junk")
train()"""
    job = either.get("job", {}) | {"patched": {"train.py": code.encode(), "new.json": b"{}"}}
    outcome = script("sys.exit('unpatched')", **either | {"job": job})
    assert outcome.status == "ok" and said(outcome) == [{"old": "mine", "beside": "mine", "new": "{}"}]
    assert contents(tmp_path) == before and "unpatched" in (tmp_path / "train.py").read_text()


@pytest.mark.cold
def test_an_install_without_bytecode_is_compiled_once_and_elsewhere(script, tmp_path, tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(sys, "pycache_prefix", str(cache / "empty"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    (tmp_path / "helper.py").write_text("")
    with contextlib.closing(Node()) as node:
        outcome = script("import helper; say(found=Path(torch.__cached__).exists()); train()", on=node)
    assert said(outcome) == [{"found": True}] and list(cache.rglob("helper.*.pyc"))
    assert not list(tmp_path.rglob("*.pyc")) and not any(name.startswith(str(cache)) for name in outcome.inputs.files)


def test_what_that_saves_a_trial_is_counted_unless_it_has_compiled_the_source_itself(tmp_path):
    (tmp_path / "helper.py").write_text("x = 1\n" * 1000)
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONDONTWRITEBYTECODE": ""}
    variables["PYTHONPYCACHEPREFIX"] = bytecode.cache(variables)
    code = f"import time, {bytecode.__name__} as b; t = time.monotonic(); time.sleep(0.1); import helper; "
    code += "import sys; sys.modules = {'helper': helper}; print(b.saved_s(t))"
    cold, warm = (
        float(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=variables)) for _ in range(2)
    )
    assert cold == 0 < warm


def test_nor_can_another_program_change_a_file(script, tmp_path):
    before = contents(tmp_path)
    assert script("assert not os.system('rm -r old; echo junk > ckpt.pt'); train()").status == "ok"
    assert contents(tmp_path) == before and mounts.protection(tmp_path).lack is None


def test_side_effects_are_there_for_those_who_ask(script, tmp_path):
    outcome = script(MESSY, job={"side_effects": True})
    assert (tmp_path / "log.txt").read_text() == "minejunk" and (tmp_path / "out/last.pt").exists()
    assert str(tmp_path / "ckpt.pt") in outcome.inputs.written


def test_a_download_is_made_once_and_a_checkpoint_beside_it_is_not_kept(script, either):
    first, second = said(script(DOWNLOADS, **either)), said(script(DOWNLOADS, **either))
    assert (first[0]["fresh"], second[0]) == (True, {"fresh": False, "data": "samples"})
    assert second[1:3] == [{"resumed": False}, {"resumed": True}]


def test_a_librarys_cache_keeps_what_it_gains_and_loses_nothing(script, tmp_path, either):
    (cache := tmp_path.parent / "cache").mkdir()
    for name in ("deleted", "changed"):
        (cache / name).write_text("mine")
    code = """
        home = Path(os.environ["TORCH_HOME"])
        (home / "deleted").unlink(), (home / "changed").write_text("junk"), (home / "weights").write_text("new")
        train()
        """
    assert script(code, env={"TORCH_HOME": str(cache)}, **either).status == "ok"
    assert {path.name: path.read_text() for path in cache.iterdir()} == {
        "deleted": "mine",
        "changed": "mine",
        "weights": "new",
    }


@pytest.mark.parametrize("place", ["/dev/shm", "/run"])
def test_memory_and_removable_disks_are_covered_too(script, place):
    if not os.access(place, os.W_OK):
        pytest.skip(f"needs to write under {place}")
    with tempfile.TemporaryDirectory(dir=place) as folder, socket.socket(socket.AF_UNIX) as service:
        Path(folder, "data").write_text("mine")
        service.bind(f"{folder}/service"), service.listen()
        connect = f"socket.socket(socket.AF_UNIX).connect('{folder}/service')" if place == "/run" else ""
        code = f"import socket; {connect}\nos.remove('{folder}/data')\n"
        code += "train(None, DataLoader(torch.rand(999, 4), 4, num_workers=1))"
        assert script(code).status == "ok" and Path(folder, "data").read_text() == "mine"


def test_without_an_overlay_or_consent_no_trial_starts(script, tmp_path, node_without_overlays):
    before, outcome = contents(tmp_path), script(MESSY, on=node_without_overlays)
    assert outcome.status == "invalid" and "--in-place" in outcome.error and not said(outcome)
    assert contents(tmp_path) == before


def test_a_memory_map_and_a_database_are_unchanged(script, tmp_path, either):
    (tmp_path / "map.bin").write_bytes(bytes(64))
    with contextlib.closing(sqlite3.connect(tmp_path / "rows.db")) as database:
        database.executescript("create table rows (n); insert into rows values (1)")
    code = """
        import numpy, sqlite3
        numpy.memmap("map.bin", mode="r+")[:] = 1
        sqlite3.connect("rows.db").executescript("delete from rows")
        train()
        """
    before = contents(tmp_path)
    assert script(code, **either).status == "ok" and contents(tmp_path) == before


def test_trackers_get_no_runs(script, tmp_path):
    before = contents(tmp_path)
    outcome = script(
        """
        import mlflow, wandb
        from torch.utils.tensorboard import SummaryWriter

        mlflow.set_tracking_uri("http://127.0.0.1:9")
        mlflow.set_experiment("mine")
        mlflow.log_metric("loss", 1)
        wandb.login()
        run = wandb.init(project="mine", mode="online")
        wandb.log({"loss": 1})
        with SummaryWriter() as board:
            board.add_scalar("loss", 1)
        say(wandb=run.settings.mode, mlflow=mlflow.MlflowClient().tracking_uri)
        train()
        """
    )
    assert outcome.status == "ok" and contents(tmp_path) == before
    assert said(outcome)[0]["wandb"] == "disabled" and said(outcome)[0]["mlflow"].startswith("sqlite:")


UNPRIVILEGED = """
import ctypes, encodings.idna, os, pathlib, sys, tempfile
from scalesweep.trainables.hooks import renames
from scalesweep.trainables.process.mounts import View
top = pathlib.Path(sys.argv[1])
project, elsewhere = top / "home/project", top / "data/shared/mine"
for folder in (project / "run", elsewhere):
    folder.mkdir(parents=True)
    (folder / "ckpt.pt").write_text("mine")
if not os.getuid():
    top.chmod(0o755)
    for path in (*(top / "home").rglob("*"), top / "home", *elsewhere.iterdir(), elsewhere):
        os.chown(path, 1234, 1234)
    os.setgroups([]), os.setgid(1234), os.setuid(1234), ctypes.CDLL(None).prctl(4, 1)
View(pathlib.Path(tempfile.mkdtemp(dir=top / "home")), project, []).enter()
renames.patch()
for folder in (project / "run", elsewhere):
    (folder / "ckpt.pt").write_text("junk")
os.rename(project / "run", project / "old")
print((project / "old/ckpt.pt").read_text(), (elsewhere / "ckpt.pt").read_text(), os.system("unshare -Ur true"))
"""


def test_a_user_without_privileges_can_write_rename_and_start_a_container():
    top = tempfile.mkdtemp()
    done = subprocess.run(
        [sys.executable, "-c", UNPRIVILEGED, top], capture_output=True, text=True, env=os.environ | {"HOME": top}
    )
    assert done.stdout == "junk junk 0\n", done.stderr
    assert {Path(top, each, "ckpt.pt").read_text() for each in ("home/project/run", "data/shared/mine")} == {"mine"}
    for place, folders, _ in os.walk(top):  # an overlay's work folder has no permissions
        for name in folders:
            Path(place, name).chmod(0o700)
    shutil.rmtree(top)
