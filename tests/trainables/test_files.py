"""A trial leaves the user's files and trackers as they were."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from scalesweep.trainables.process import mounts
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
            warning, warm = mounts.warning(Path.cwd()), Node()
        assert "allows no overlay" in warning
        yield warm
        warm.close()


@pytest.fixture(params=["overlay", "copies"])
def either(request):
    return {"on": request.getfixturevalue("node_without_overlays")} if request.param == "copies" else {}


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


def test_an_install_without_bytecode_is_compiled_once_and_elsewhere(script, tmp_path, tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(sys, "pycache_prefix", str(cache / "empty"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    (tmp_path / "helper.py").write_text("")
    with contextlib.closing(Node()) as node:
        outcome = script("import helper; say(found=Path(torch.__cached__).exists()); train()", on=node)
    assert said(outcome) == [{"found": True}] and list(cache.rglob("helper.*.pyc"))
    assert not list(tmp_path.rglob("*.pyc")) and not any(name.startswith(str(cache)) for name in outcome.inputs.files)


def test_nor_can_another_program_change_a_file(script, tmp_path):
    before = contents(tmp_path)
    assert script("assert not os.system('rm -r old; echo junk > ckpt.pt'); train()").status == "ok"
    assert contents(tmp_path) == before and mounts.warning(tmp_path) == ""


def test_side_effects_are_there_for_those_who_ask(script, tmp_path):
    outcome = script(MESSY, job={"side_effects": True})
    assert (tmp_path / "log.txt").read_text() == "minejunk" and (tmp_path / "out/last.pt").exists()
    assert str(tmp_path / "ckpt.pt") in outcome.inputs.written


def test_a_download_is_made_once_and_a_checkpoint_beside_it_is_not_kept(script, either):
    first, second = said(script(DOWNLOADS, **either)), said(script(DOWNLOADS, **either))
    assert (first[0]["fresh"], second[0]) == (True, {"fresh": False, "data": "samples"})
    assert second[1:3] == [{"resumed": False}, {"resumed": True}]


def test_a_librarys_cache_stays_real(script, tmp_path):
    cache = tmp_path.parent / "cache"
    outcome = script("Path(os.environ['TORCH_HOME'], 'weights').touch(); train()", env={"TORCH_HOME": str(cache)})
    assert outcome.status == "ok" and (cache / "weights").exists()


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


def test_a_user_without_privileges_gets_an_overlay_too():
    program = """
import os, pathlib, sys, tempfile
from scalesweep.trainables.process.mounts import View
if not os.getuid():
    import ctypes, encodings.idna
    os.chown(sys.argv[1], 65534, 65534), os.setgid(65534), os.setuid(65534), ctypes.CDLL(None).prctl(4, 1)
(folder := pathlib.Path(sys.argv[1], "project")).mkdir()
(folder / "ckpt.pt").write_text("mine")
View(pathlib.Path(tempfile.mkdtemp(dir=sys.argv[1])), folder, []).enter()
(folder / "ckpt.pt").write_text("junk")
print((folder / "ckpt.pt").read_text())
"""
    home = tempfile.mkdtemp()
    done = subprocess.run([sys.executable, "-c", program, home], capture_output=True, text=True)
    assert (done.stdout, Path(home, "project/ckpt.pt").read_text()) == ("junk\n", "mine"), done.stderr
    for place, folders, _ in os.walk(home):  # an overlay's work folder has no permissions
        for name in folders:
            Path(place, name).chmod(0o700)
    shutil.rmtree(home)
