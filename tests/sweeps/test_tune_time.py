"""What `tune` keeps when time is short: a recipe that an earlier run has proven, and the patch."""

import random

import pytest

from support.planned import Played, step_ms


def compiling(task):
    """As with DDPM on an H100."""
    if not task.point.settings["compile"] or task.tag.startswith(("again", "live")):
        return {}
    if task.tag == "try":
        return {"trial_s": 115, "switch_s": 113}
    return {} if task.continues else {"trial_s": 55, "startup_s": 45}


def halved(settings):
    return 0, 0, 20 if settings["compile"] else 40


@pytest.mark.parametrize("seed", range(30))
def test_whatever_its_budget_a_later_run_never_ends_with_less(tmp_path, seed):
    draw = random.Random(seed)
    starts = {lever: draw.choice([0, 10, 40]) for lever in ("cache", "cuda_graphs", "precision", "compile")}

    def costs(settings):
        return [each * (0.6 if settings["compile"] else 1) for each in step_ms(settings)]

    fault = draw.choice(["nothing", "try cache=device", "pair 3, precision", "pair 1, precision", "try precision"])
    aside = {"status": "skipped", "samples_per_s": None, "error": "precision=bf16 steps aside: it was off."}

    def changes(task):
        if task.purpose.startswith(fault):
            return aside | ({"status": "failed", "error": "It crashed."} if "cache" in fault else {})
        late = sum(each for lever, each in starts.items() if task.point.settings[lever]) * (task.tag == "try")
        return {"trial_s": late + 2, "switch_s": late, "dataset_samples": 1e5} if late else {"dataset_samples": 1e5}

    done, gain, start_s = {}, 1, draw.choice([1, 8])
    for budget in [draw.choice([100, 200, 300]), *draw.choices([15, 40, 85, 150, 300], k=3)]:
        played = Played(tmp_path, costs, changes, 0.03, seed, done, start_s=start_s, budget_seconds=budget)
        assert played.recipe.gain >= gain and played.seconds <= budget
        done, gain = played.rows, played.recipe.gain


@pytest.mark.parametrize("budget", range(190, 310, 20))
def test_on_several_gpus_the_verifying_starts_have_their_time_too(tmp_path, budget):
    played = Played(tmp_path, changes=compiling, start_s=20, budget_seconds=budget, grid={"gpus": 2})
    assert played.recipe.settings and sum(task.role == "verify" for task in played.tasks) == 3


def test_a_lever_that_failed_is_tried_again_by_a_later_run(tmp_path):
    def lacking(task):
        return {"status": "failed", "samples_per_s": None, "error": "No gcc."} if task.point.settings["compile"] else {}

    costs = lambda settings: (0, 1 if settings["cuda_graphs"] else 20, halved(settings)[2])  # noqa: E731
    first = Played(tmp_path, costs, lacking)
    assert first.recipe.settings == {"cuda_graphs": True} and first.reasons["compile"] == "No gcc."
    assert not Played(tmp_path, costs, done=first.rows, budget_seconds=8).recipe.untried
    assert Played(tmp_path, costs, done=first.rows).recipe.settings == {"cuda_graphs": True, "compile": True}


def test_the_pairs_before_a_failed_audit_are_no_proof_for_a_later_run(tmp_path):
    aside = {"status": "skipped", "samples_per_s": None, "error": "precision=bf16 steps aside: it was off."}
    changes = lambda task: aside if task.purpose.startswith("pair 3, precision") else {}  # noqa: E731
    first = Played(tmp_path, changes=changes)
    assert first.recipe.settings == {"cache": "device", "cuda_graphs": True}
    assert Played(tmp_path, changes=changes, done=first.rows, budget_seconds=8).recipe.settings == first.recipe.settings


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("import torch\nloader = torch.utils.data.DataLoader(range(9))\n")
    sites = {"script": {"file": "train.py"}, "loader": {"file": "train.py", "line": 2}}
    return lambda *args, **more: Played(tmp_path / "out", *args, command="python train.py", sites=sites, **more)


def patched(played):
    return [task.purpose for task in played.tasks if task.patched]


@pytest.mark.parametrize("budget", range(240, 420, 20))
def test_a_long_compilation_leaves_no_recipe_without_its_patch(scripted, budget):
    played = scripted(halved, compiling, start_s=8, budget_seconds=budget, forbid="cudnn_benchmark")
    assert played.recipe.settings == {"compile": True} and b'"compile": true' in played.patch
    assert len(patched(played)) == 1 and played.seconds <= budget
    again = scripted(halved, compiling, start_s=8, budget_seconds=85, forbid="cudnn_benchmark", done=played.rows)
    assert (again.recipe.gain, again.patch, again.recipe.patch) == (
        played.recipe.gain,
        played.patch,
        played.recipe.patch,
    )


@pytest.mark.parametrize("budget", [96, 100, 120])
def test_nor_do_the_further_pairs_of_a_small_gain(scripted, budget):
    def changes(task):
        is_lucky = task.purpose.startswith("pair") and task.repeat % 2 and not task.point.settings["cuda_graphs"]
        return ({"samples_per_s": 4150} if is_lucky else {}) | ({"trial_s": 3} if task.tag.startswith("live") else {})

    costs = lambda settings: (0, 2.5 if settings["cuda_graphs"] else 5, 5)  # noqa: E731
    played = scripted(costs, changes, start_s=7, budget_seconds=budget, forbid="cudnn_benchmark")
    assert played.recipe.pairs > 3 and played.patch


def test_plain_edits_wait_for_a_run_with_time_for_them(scripted):
    costs = lambda settings: (0 if settings["workers"] else 40, 0, 5)  # noqa: E731
    options = {"start_s": 20, "grid": {"workers": [0, 4]}, "forbid": ["cache", "compile", "cudnn_benchmark"]}
    short = scripted(costs, budget_seconds=95, **options)
    assert patched(short) == ["pair 1, workers=4, patched"] and short.recipe.patch["plain"] == []
    assert scripted(costs, done=short.rows, **options).recipe.patch["plain"] == ["workers"]


@pytest.mark.parametrize("fault", [{"offset": 0.5}, {"status": "failed", "samples_per_s": None, "error": "No."}])
def test_a_fault_of_the_patched_script_is_not_laid_on_a_lever(scripted, fault):
    def changes(task):
        return fault | {"trial_s": 1} if task.patched else compiling(task)

    options = {"start_s": 8, "budget_seconds": 250, "forbid": "cudnn_benchmark"}
    played = scripted(halved, changes, **options)
    assert patched(played)[0] == "pair 1, compile=true, patched" and played.patch is None
    assert scripted(halved, changes, done=played.rows, **options).recipe.settings == {"compile": True}
