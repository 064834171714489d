"""What `tune` tries, keeps and claims, on a made-up training."""

import math

import pytest

from scalesweep.sweeps import InputError
from scalesweep.sweeps.config import freedom, spec
from support.planned import Played, step_ms


def test_it_follows_the_diagnosis_from_one_limit_to_the_next(tmp_path):
    recipe = (played := Played(tmp_path)).recipe
    assert [each["settings"] for each in recipe.levers] == [
        {"cache": "device"},
        {"cuda_graphs": True},
        {"precision": "bf16"},
    ]
    assert recipe.gain == pytest.approx(56 / 5) and recipe.pairs == 3
    assert recipe.levers[0]["share"] == pytest.approx(math.log(56 / 16) / math.log(56 / 5))
    assert (recipe.startup_added_s, recipe.payback_steps) == (2, math.ceil(2 / 0.051))
    assert [task.point.id == recipe.point for task in played.tasks[-6:]] == [True, False, False, True, True, False]
    assert played.starts == 3 + 6  # the looks before, with and after cudnn.benchmark; and the pairs


def overlapping(python_ms, load_ms=0):
    """Kernels run in the shadow of the Python that launches them, and two workers in the shadow of both."""

    def costs(settings):
        kernels = 6 if settings["precision"] == "bf16" else 12
        step = max(kernels, 2 if settings["cuda_graphs"] else python_ms)
        return max(0, load_ms / (settings["workers"] or 2) - step), step - kernels, kernels

    return costs


def tried(played):
    return [task.purpose.removeprefix("try ") for task in played.tasks if task.tag == "try"]


def test_the_host_goes_before_larger_kernels_that_wait_for_it(tmp_path):
    played = Played(tmp_path, overlapping(17))
    assert tried(played)[0] == "cuda_graphs=true" and played.recipe.gain == pytest.approx(17 / 6)


def test_a_lever_that_another_limit_hides_is_tried_with_the_cure_for_that(tmp_path):
    played = Played(tmp_path, overlapping(14))
    assert tried(played)[:2] == ["precision=bf16", "precision=bf16 cuda_graphs=true"]
    assert played.recipe.gain == pytest.approx(14 / 6) and "precision" not in played.reasons


def test_a_loader_that_only_just_keeps_up_does_not_end_the_tuning(tmp_path):
    """As with CIFAR-10 on an H100, where neither the graphs nor more workers gain anything alone."""

    def changes(task):
        random = {"status": "skipped", "samples_per_s": None, "error": "Its samples are random."}
        return {"workers": task.point.settings["workers"] or 2} | (random if task.point.settings["cache"] else {})

    played = Played(tmp_path, overlapping(30, load_ms=60), changes)
    assert {"cuda_graphs", "workers"} < set(played.recipe.levers[0]["settings"])
    assert played.recipe.gain == pytest.approx(30 / 6) and sum("cache" in each for each in tried(played)) == 1


def test_so_is_one_that_only_frees_the_cores(tmp_path):
    """Workers on every core just keep up. The card's own decoding costs as much, but lets faster kernels show."""

    def costs(settings):
        kernels = 25 if settings["precision"] == "bf16" else 50
        return 20 if settings["gpu_images"] else 70 - kernels, 0, kernels

    def changes(task):
        random = {"status": "skipped", "samples_per_s": None, "error": "Its samples are random."}
        own = {"workers": 15, "cores": 16, "busy_cores": 16}
        own |= {"busy_cores": 4, "wait_ms": 2} if task.point.settings["gpu_images"] else {}
        return own | (random if task.point.settings["cache"] else {})

    recipe = Played(tmp_path, costs, changes).recipe
    assert recipe.settings["gpu_images"] and recipe.gain == pytest.approx(70 / 45)


def test_a_hidden_lever_that_moves_the_loss_does_not_take_a_sound_one_with_it(tmp_path):
    played = Played(tmp_path, overlapping(14), lambda task: {"offset": task.point.settings["precision"] == "bf16"})
    assert played.recipe.settings == {"cuda_graphs": True}


@pytest.mark.parametrize("budget", range(70, 220, 15))
def test_a_lever_with_long_trials_does_not_overrun_the_budget(tmp_path, budget):
    def changes(task):
        slow = task.point.settings["cache"] and not task.steps
        return {"trial_s": 15, "validation_s": 10} if slow else {}

    played = Played(tmp_path, changes=changes, budget_seconds=budget)
    assert played.seconds <= budget and (played.recipe.settings or budget < 100)


NO_CURE = ["cache", "gpu_images"]


@pytest.mark.parametrize(("levels", "allow", "kept"), [(1, [], True), (3, [], False), (3, ["pixels"], True)])
def test_the_card_decodes_what_workers_cannot_if_its_pixels_are_close_or_allowed(tmp_path, levels, allow, kept):
    def changes(task):
        is_off = task.point.settings["gpu_images"] and levels > (task.point.settings["pixel_levels"] or 1)
        return {"status": "skipped", "samples_per_s": None, "error": "Too far."} if is_off else {}

    costs = lambda settings: (0 if settings["gpu_images"] else 20, 0, 5)  # noqa: E731
    recipe = Played(tmp_path, costs, changes, grid={"workers": 15}, forbid="cache", allow=allow).recipe
    assert ("gpu_images" in recipe.settings) == kept and bool(recipe.cautions) == bool(allow)


def test_a_host_bound_step_on_a_cpu_tries_the_cheap_levers_before_the_compiler(tmp_path):
    without_a_loader = {"device": "cpu"} | dict.fromkeys(["replay_host_ms", "replay_device_ms", "replay_alone_ms"])
    played = Played(tmp_path, lambda _: (0, 8, 2), lambda _: without_a_loader, device="cpu")
    assert tried(played) == ["fused_optimizer=true", "threads=1", "compile=true"]


@pytest.mark.parametrize("when", ["again precision=bf16", "pair 2, precision=bf16", "pair 3, precision=bf16"])
@pytest.mark.parametrize("kernels", [4, 8.5])
def test_a_lever_that_fails_a_later_audit_goes_and_takes_no_other_with_it(tmp_path, when, kernels):
    def costs(settings):
        return 0, 0, (kernels if settings["precision"] == "bf16" else 10) * (0.85 if settings["channels_last"] else 1)

    def changes(task):
        aside = {"status": "skipped", "samples_per_s": None, "error": "precision=bf16 steps aside: it was off."}
        return {"kernel_ms": 10} | (aside if task.purpose.startswith(when) else {})

    recipe = Played(tmp_path, costs, changes, forbid=["cudnn_benchmark"]).recipe
    (reason,) = (each["reason"] for each in recipe.rejected if each["settings"] == {"precision": "bf16"})
    assert recipe.settings == {"channels_last": True} and "was off" in reason


def test_a_pause_that_one_trial_did_not_see_is_no_gain(tmp_path):
    def changes(task):
        return {"validation_ms": 4} | ({"between_epochs_ms": 40} if task.tag == "first" else {})

    assert Played(tmp_path, changes=changes).recipe.gain < 2.1  # 100 ms become 49 at best


def test_long_checkpoints_go_behind_the_training(tmp_path):
    def changes(task):
        return {"checkpoint_ms": 1 if task.point.settings["background_saves"] else 5} if task.probe else {}

    recipe = Played(tmp_path, lambda _: (0, 0, 5), changes).recipe
    assert recipe.settings == {"background_saves": True} and recipe.gain == pytest.approx(10 / 6)


def test_no_trial_is_spent_on_a_step_that_waits_for_busy_workers(tmp_path):
    played = Played(tmp_path, lambda settings: (20, 5, 5), grid={"workers": 15}, forbid=NO_CURE)
    assert tried(played) == [] and not played.recipe.settings


@pytest.mark.parametrize("busy_cores", [8, 15.2])
def test_nor_on_one_that_workers_slow_by_filling_every_core(tmp_path, busy_cores):
    """As with DCGAN on an H100, whose step then hardly waits, and moves by a fifth from trial to trial."""
    measured = {"wait_ms": 1, "busy_cores": busy_cores, "cores": 16}
    played = Played(tmp_path, lambda _: (8, 6, 3), lambda _: measured, grid={"workers": 15}, forbid=NO_CURE)
    assert bool(tried(played)) == (busy_cores == 8)


def test_a_cache_is_costed_by_the_dataset_and_names_the_budget_that_allows_it(tmp_path):
    endless = Played(tmp_path / "endless", changes=lambda _: {"epoch_samples": 1e10})
    assert endless.recipe.settings["cache"] == "device"
    large = {"dataset_samples": 5.12e5, "cores": 16}
    reason = Played(tmp_path / "large", changes=lambda _: large).reasons["cache"]
    assert "about 40 s" in reason and "--budget 9m" in reason
    assert Played(tmp_path / "longer", changes=lambda _: large, budget_seconds=540).recipe.settings["cache"] == "device"


def test_what_would_not_outlast_an_epoch_is_not_tried(tmp_path):
    renewed = {"flags": "dataset_changes", "inert_axes": "persistent_workers", "epoch_samples": 1000}
    played = Played(tmp_path, changes=lambda _: renewed)
    assert "changes its dataset in each epoch" in played.reasons["cache"]
    assert "workers" in played.recipe.settings and not {"cache", "persistent_workers"} & set(played.recipe.settings)


def test_no_trial_is_spent_on_a_lever_with_nothing_to_act_on(tmp_path):
    inert = {"fused_optimizer", "channels_last", "cudnn_benchmark"}
    for name, axes in (("all", set()), ("some", inert)):
        played = Played(tmp_path / name, lambda _: (0, 5, 5), lambda _, axes=axes: {"inert_axes": ",".join(axes)})
        assert inert - {each.partition("=")[0] for each in tried(played)} == axes


@pytest.mark.parametrize("peak_gib", [30, 50])
def test_graphs_must_leave_room_for_a_batch_that_no_trial_saw(tmp_path, peak_gib):
    played = Played(tmp_path, changes=lambda task: {"peak_memory_gib": peak_gib, "card_memory_gib": 80})
    assert ("cuda_graphs" in played.recipe.settings) == (peak_gib == 30)
    assert ("might not fit" in played.reasons.get("cuda_graphs", "")) == (peak_gib == 50)


@pytest.mark.parametrize(("device", "tries"), [("cpu", 1), ("cuda", 2)])
def test_a_lever_that_was_far_slower_gets_another_try_only_on_a_card(tmp_path, device, tries):
    def costs(settings):
        return 0, 20 if settings["precision"] == "bf16" else 0, 5 if settings["channels_last"] else 10

    assert sum("bf16" in each for each in tried(Played(tmp_path, costs, device=device))) == tries


def test_a_lever_that_crashes_makes_way_for_the_next(tmp_path):
    crash = {"status": "failed", "samples_per_s": None, "error": "It crashed."}
    played = Played(tmp_path, changes=lambda task: crash if task.point.settings["cache"] == "device" else {})
    assert played.recipe.settings["cache"] == "host" and played.reasons["cache"] == "It crashed."


@pytest.mark.parametrize(("offset", "reason"), [(0.5, "seeds are at most"), (math.nan, "nan at step 0")])
def test_a_faster_change_that_moves_the_loss_is_rejected(tmp_path, offset, reason):
    played = Played(tmp_path, changes=lambda task: {"offset": offset} if task.point.settings["cuda_graphs"] else {})
    assert "cuda_graphs" not in played.recipe.settings and reason in played.reasons["cuda_graphs"]


def test_noise_is_seldom_taken_for_a_gain(tmp_path):
    recipes = [Played(tmp_path / str(seed), lambda _: (0, 5, 5), noise=0.1, seed=seed).recipe for seed in range(40)]
    assert sum(bool(recipe.settings) for recipe in recipes) <= 2
    assert all(recipe.gain == 1 for recipe in recipes if not recipe.settings)


def test_the_interval_holds_the_true_gain_though_the_looks_were_noisy(tmp_path):
    held = 0
    for seed in range(30):
        played = Played(tmp_path / str(seed), noise=0.1, seed=seed)
        truth = 56 / sum(
            step_ms(next(task.point for task in played.tasks if task.point.id == played.recipe.point).settings)
        )
        held += played.recipe.gain_low <= truth <= played.recipe.gain_high
    assert held >= 26


def test_a_gain_that_three_pairs_leave_in_doubt_gets_five(tmp_path):
    def changes(task):
        is_lucky = task.tag.startswith("pair") and task.repeat < 2 and not task.point.settings["cuda_graphs"]
        return {"samples_per_s": 3200 * (1.15, 0.92)[task.repeat]} if is_lucky else {}

    recipe = Played(tmp_path, lambda settings: (0, 3 if settings["cuda_graphs"] else 5, 5), changes).recipe
    assert (recipe.settings, recipe.pairs) == ({"cuda_graphs": True}, 5)


def test_pinned_and_forbidden_levers_are_never_tried(tmp_path):
    played = Played(tmp_path, grid={"precision": "fp32", "workers": [0, 3]}, forbid="cache, cuda_graphs")
    tried = {name: {task.point.settings[name] for task in played.tasks} for name in freedom.LEVERS}
    assert (tried["precision"], tried["workers"], tried["cache"], tried["cuda_graphs"]) == (
        {"fp32"},
        {0, 3},
        {None},
        {None},
    )
    assert played.recipe.settings == {"workers": 3} and played.recipe.pinned["precision"] == "fp32"


def test_the_batch_changes_only_if_that_is_allowed_and_then_with_a_caution(tmp_path):
    assert not Played(tmp_path / "a").recipe.cautions
    recipe = Played(tmp_path / "b", allow="batch").recipe
    assert recipe.settings["batch_per_gpu"] == 256 and "changes what is learned" in recipe.cautions[0]


def test_the_proof_fits_in_the_budget_and_a_second_run_goes_on(tmp_path):
    short = Played(tmp_path, budget_seconds=40)
    assert short.seconds <= 40 and short.recipe.settings == {"cache": "device"} and short.recipe.untried
    longer = Played(tmp_path, done=short.rows, budget_seconds=short.recipe.budget_needed_s)
    assert len(longer.recipe.settings) == 3 and not {task.name for task in longer.tasks} & set(short.rows)
    assert Played(tmp_path, done=longer.rows).tasks == []


def test_a_lever_whose_own_proof_does_not_fit_is_named(tmp_path):
    def changes(task):
        return {"switch_s": 30, "trial_s": 32} if task.purpose == "try cache=device cuda_graphs=true" else {}

    played = Played(tmp_path, changes=changes, budget_seconds=80)
    assert played.recipe.settings["cache"] == "device" and {"cuda_graphs": True} in played.recipe.untried
    assert "no time to prove" in played.reasons["cuda_graphs"]


@pytest.mark.parametrize("budget", [60, 70])
def test_a_budget_that_holds_no_proof_is_still_spent_and_not_lost(tmp_path, budget):
    short = Played(tmp_path, start_s=20, budget_seconds=budget)
    assert 0.85 * budget < short.seconds <= budget and not short.recipe.settings
    assert "3.5" in short.reasons["cache"] and "no time to prove" in short.reasons["cache"]
    longer = Played(tmp_path, start_s=20, done=short.rows, budget_seconds=short.recipe.budget_needed_s)
    assert longer.recipe.settings["cache"] == "device" and "cache=device" not in tried(longer)


@pytest.mark.parametrize("budget", [100, 120, 300])
def test_a_script_that_is_slow_to_start_is_started_seldom(tmp_path, budget):
    played = Played(tmp_path, start_s=15, budget_seconds=budget, forbid="cudnn_benchmark")
    assert played.recipe.settings and played.recipe.pairs == 3 and played.seconds <= budget
    assert played.starts == (7 if budget == 300 else 3) and (budget < 120 or len(played.recipe.settings) == 3)


@pytest.mark.parametrize("hanging", ["first", "try", "pair", "fused_optimizer", "cuda_graphs"])
def test_a_script_that_hangs_does_not_overrun_the_budget(tmp_path, hanging):
    def changes(task):
        return {"trial_s": 1e6} if task.tag.startswith(hanging) or task.point.settings.get(hanging) else {}

    played = Played(tmp_path, changes=changes)
    assert played.seconds <= 300
    assert bool(played.recipe and played.recipe.settings) == (hanging in ("fused_optimizer", "cuda_graphs"))


def test_a_gain_that_is_only_the_hosts_drift_is_measured_again_and_dropped(tmp_path):
    played = Played(tmp_path, lambda _: (0, 5, 5), lambda task: {"samples_per_s": 2950} if task.tag == "first" else {})
    assert any(task.tag.startswith("again") for task in played.tasks)
    assert not any(task.tag.startswith("pair") for task in played.tasks)


def test_so_is_one_that_was_a_lucky_window(tmp_path):
    played = Played(tmp_path, lambda _: (0, 5, 5), lambda task: {"samples_per_s": 3500} if task.tag == "try" else {})
    assert not any(task.tag.startswith("pair") for task in played.tasks)


def test_so_is_one_that_rests_on_one_slow_look_at_the_other_side(tmp_path):
    looks = []

    def changes(task):
        looks.append(task.tag.startswith("again") and task.purpose == "again as it is")
        return {"samples_per_s": 2600} if looks[-1] and sum(looks) == 3 else {}

    played = Played(tmp_path, lambda _: (0, 5, 5), changes)
    assert sum(looks) >= 3 and not any(task.tag.startswith("pair") for task in played.tasks)


def test_a_cold_first_trial_does_not_end_the_tuning(tmp_path):
    played = Played(tmp_path, changes=lambda task: {"trial_s": 25} if task.tag == "first" else {}, budget_seconds=120)
    assert played.seconds <= 120 and played.recipe.settings["cache"] == "device"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"grid": {"gpus": [1, 2]}}, "grid.gpus: `tune` does not choose this"),
        ({"grid": {"batch_per_gpu": [8, 16]}}, "pass --allow batch"),
        ({"grid": {"batch_per_gpu": "max"}}, "needs a number"),
        ({"forbid": ["compil"]}, "Did you mean 'compile'"),
        ({"allow": "everything"}, "Use one of: batch, length, compression, pixels, order"),
    ],
)
def test_bad_input_is_refused_with_its_fix(content, message):
    with pytest.raises(InputError, match=message):
        freedom.for_tuning(spec.load({"command": "python -c pass"} | content, {}))


def test_a_budget_is_a_length_of_time():
    assert [freedom.seconds(each) for each in ("90", "90s", "1.5m", "2 min", "1H", 30.5)] == [
        90,
        90,
        90,
        120,
        3600,
        30.5,
    ]
    for wrong in ("soon", "0", "-5m", "", "5 days"):
        with pytest.raises(InputError, match="Write 90s"):
            freedom.seconds(wrong)


def test_the_gain_is_that_of_an_epoch_and_the_run_counts_its_start(tmp_path):
    recipe = Played(tmp_path, changes=lambda task: {"validation_ms": 14.0} if task.probe else {}, epochs=10).recipe
    assert (recipe.gain, recipe.step_gain) == pytest.approx((70 / 19, 56 / 5))
    steps = 5e4 / 32
    assert (recipe.epoch_s_before, recipe.epoch_s) == pytest.approx((steps * 0.07, steps * 0.019))
    assert (recipe.run_s_before, recipe.run_s) == pytest.approx((1 + 10 * steps * 0.07, 3 + 10 * steps * 0.019))


def test_a_validation_that_matters_is_timed_under_the_recipe_however_short_the_budget(tmp_path):
    def changes(task):
        return {"validation_ms": {"first": 20, "pair": 1}.get(task.tag.partition("-")[0]) if task.probe else None}

    recipes = [
        Played(tmp_path / str(seconds), changes=changes, budget_seconds=seconds).recipe for seconds in range(30, 70, 2)
    ]
    found = [each for each in recipes if each.settings]
    assert len(found) > 5 and all(each.gain > each.step_gain for each in found)


def test_a_lever_that_slows_validation_by_more_than_it_saves_is_not_kept(tmp_path):
    played = Played(
        tmp_path, changes=lambda task: {"validation_ms": 30.0 if task.point.settings["cuda_graphs"] else 10.0}
    )
    assert "cuda_graphs" not in played.recipe.settings and played.recipe.run_s is None


@pytest.mark.parametrize("steps", [1000, 100_000])
def test_nor_is_one_that_does_not_pay_back_within_the_run(tmp_path, steps):
    def changes(task):
        return {"switch_s" if task.continues else "startup_s": 40} if task.point.settings["cuda_graphs"] else {}

    played = Played(tmp_path, changes=changes, steps=steps)
    assert ("cuda_graphs" in played.recipe.settings) == (steps > 1000)
    assert ("saves 8.0 s" in played.reasons.get("cuda_graphs", "")) == (steps == 1000)


@pytest.mark.parametrize(("steps", "is_kept"), [(20, False), (200, True)])
def test_a_start_too_brief_for_one_trial_to_show_must_still_pay_back(tmp_path, steps, is_kept):
    recipe = Played(tmp_path, steps=steps).recipe
    assert bool(recipe.settings) == is_kept and recipe.run_s <= recipe.run_s_before
    assert is_kept or "in the whole run" in recipe.rejected[-1]["reason"]


@pytest.mark.parametrize("may_pad", [True, False])
def test_graphs_come_with_padding_where_lengths_vary_and_without_where_that_is_refused(tmp_path, may_pad):
    def changes(task):
        refused = {"status": "skipped", "samples_per_s": None, "error": "It has a cache."}
        is_refused = task.point.settings["pad_lengths"] and not may_pad
        return {"tokens_per_s": 1.0, "input_shapes": 5} | (refused if is_refused else {})

    settings = Played(tmp_path, changes=changes).recipe.settings
    assert settings["cuda_graphs"] and ("pad_lengths" in settings) == may_pad and settings["cudnn_attention"] is False


def test_one_stalled_pair_does_not_throw_a_small_gain_away(tmp_path):
    stall = lambda task: {"samples_per_s": 2800} if task.purpose == "pair 3, cuda_graphs=true" else {}  # noqa: E731
    recipe = Played(
        tmp_path, lambda settings: (0, 3.5 if settings["cuda_graphs"] else 5, 5), stall, forbid="precision"
    ).recipe
    assert recipe.settings == {"cuda_graphs": True} and recipe.pairs > 5


def test_a_lever_is_not_blamed_for_what_the_profiler_has_left(tmp_path):
    after_probes = lambda task: {"samples_per_s": 2000} if task.continues else {}  # noqa: E731
    assert "1.00x" in Played(tmp_path, lambda _: (0, 5, 5), after_probes).reasons["cuda_graphs"]


def slow_to_start(**seconds):
    def changes(task):
        late = sum(each for lever, each in seconds.items() if task.point.settings[lever])
        return {"trial_s": late, "switch_s": late - 2} if late and task.tag == "try" else {}

    return changes


def test_the_compiler_goes_before_cudnns_search_which_could_take_all_its_time(tmp_path):
    costs = lambda settings: (0, 0, 20 if settings["compile"] else 40)  # noqa: E731
    assert Played(tmp_path, costs, slow_to_start(compile=60, cudnn_benchmark=500)).recipe.settings["compile"]


@pytest.mark.parametrize("steps", [1000, 5000])
def test_no_longer_is_spent_on_a_levers_start_than_the_whole_run_takes(tmp_path, steps):
    played = Played(tmp_path, changes=slow_to_start(compile=200, cudnn_benchmark=200), steps=steps)
    assert played.seconds < 80 + 2 * steps * 0.005 + 30 and not played.recipe.untried
    assert all("longer to start than all" in played.reasons[lever] for lever in ("compile", "cudnn_benchmark"))


@pytest.mark.parametrize(("compiles", "start_s"), [(False, 1), (True, 9)])
def test_a_cold_first_start_counts_in_the_run_only_if_the_script_compiles(tmp_path, compiles, start_s):
    cold = lambda task: {"startup_s": 9, "compile": compiles} if task.tag == "first" else {}  # noqa: E731
    assert Played(tmp_path, changes=cold, steps=1000).recipe.run_s_before == pytest.approx(start_s + 56)


@pytest.mark.parametrize("meeting", ["cuda_graphs", "precision"])
def test_a_validation_that_the_cache_has_shortened_is_no_gain_or_loss_of_a_later_lever(tmp_path, meeting):
    """As with MNIST on an H100, where only some looks are long enough to meet an epoch's end."""

    def changes(task):
        meets = task.tag == "try" and task.point.settings[meeting] and not task.point.settings["channels_last"]
        return {"validation_ms": 20 if task.tag == "first" else 0.1 if meets else None}

    def costs(settings):
        return *step_ms(settings)[:2], 4 if settings["channels_last"] else 6

    assert set(Played(tmp_path, costs, changes).recipe.settings) == {"cache", "cuda_graphs", "channels_last"}


def test_what_a_lever_imports_without_bytecode_counts_in_its_start(tmp_path):
    played = Played(tmp_path, changes=lambda task: {"bytecode_s": 7 if task.point.settings["cuda_graphs"] else 4})
    assert played.recipe.startup_added_s == 2 + 3


def test_a_scripts_own_cold_compilation_is_not_awaited_in_the_trials_after_it(tmp_path):
    cold = lambda task: {"startup_s": 60, "trial_s": 63} if task.tag == "first" else {}  # noqa: E731
    played = Played(tmp_path, changes=cold, budget_seconds=150)
    assert played.recipe.settings and played.starts >= 1 + 6  # the pairs did not have to share a process


def downloading(more=lambda task: {}):
    """Its first start takes 100 s, and each later one 1."""
    return lambda task: {"startup_s": 100, "trial_s": 105} if task.tag == "first" else more(task)


def test_the_time_that_a_proof_leaves_goes_to_further_levers(tmp_path):
    played = Played(tmp_path, changes=downloading())
    assert played.recipe.gain == pytest.approx(56 / 5) and not played.recipe.untried and played.seconds <= 300
    assert "cache" not in played.reasons and len(played.recipe.levers) == 3
    assert Played(tmp_path, done=played.rows).tasks == []


SETBACKS = {
    "gained only": {"samples_per_s": 1500},
    "seeds are at most": {"offset": 0.5},
    "no time to prove": {"trial_s": 1e6},
    "It crashed": {"status": "failed", "samples_per_s": None, "error": "It crashed."},
}


@pytest.mark.parametrize("reason", SETBACKS)
def test_a_proven_recipe_stands_if_a_longer_one_fails_its_own_proof(tmp_path, reason):
    def changes(task):
        return SETBACKS[reason] if task.tag.startswith(("pair", "live")) and task.point.settings["cuda_graphs"] else {}

    played = Played(tmp_path, changes=downloading(changes), forbid="precision")
    assert played.recipe.settings == {"cache": "device"} and played.recipe.gain == pytest.approx(56 / 16)
    assert played.recipe.samples_per_s == pytest.approx(2000) and reason in played.reasons["cuda_graphs"]


@pytest.mark.parametrize(("device", "is_close"), [("cuda", False), ("cpu", True)])
def test_a_small_gain_that_the_cards_kernels_bear_out_is_not_timed_again(tmp_path, device, is_close):
    played = Played(tmp_path, lambda settings: (0, 1, 10 if settings["precision"] == "bf16" else 12), device=device)
    assert played.recipe.settings == {"precision": "bf16"}
    assert any(task.purpose == "again as it is" for task in played.tasks) == is_close


def test_a_short_proof_takes_its_turns_in_the_process_that_has_compiled(tmp_path):
    costs = lambda settings: (0, 0, 20 if settings["compile"] else 40)  # noqa: E731

    def changes(task):
        return slow_to_start(compile=90)(task) | ({"trial_s": 60} if task.tag == "first" else {})

    played = Played(tmp_path, costs, changes, start_s=15, forbid="cudnn_benchmark")
    first = [task for task in played.tasks if task.purpose.startswith("pair 1")]
    assert played.recipe.settings == {"compile": True} and played.starts == 3
    assert [(task.point.settings["compile"], task.stays) for task in first] == [(None, False), (True, True)]


@pytest.mark.parametrize("source", ["the Trainer", "the loop", None])
def test_only_a_trainer_is_let_run_ahead(tmp_path, source):
    costs = lambda settings: (0, 1 if settings["run_ahead"] else 5, 5)  # noqa: E731
    recipe = Played(tmp_path, costs, lambda _: {"length_source": source}).recipe
    assert recipe.settings == ({"run_ahead": True} if source == "the Trainer" else {})


def test_what_was_slow_only_the_first_time_is_not_charged_to_a_second_proof(tmp_path):
    """As with CIFAR-10 on an H100, where cuDNN's first search takes 14 s, and again in bf16."""

    def costs(settings):
        return 0, 0, 12 - 3 * (settings["precision"] == "bf16") - 4 * bool(settings["channels_last"])

    def changes(task):
        cold = {"first": {"startup_s": 20, "trial_s": 34, "validation_ms": 2}, "try": {"switch_s": 14, "trial_s": 18}}
        return cold[task.tag] if task.tag == "first" or task.purpose == "try precision=bf16" else {}

    played = Played(tmp_path, costs, changes, start_s=6, budget_seconds=190)
    assert played.recipe.settings == {"precision": "bf16", "channels_last": True} and played.seconds <= 190


def test_a_lever_that_an_audit_has_named_goes_without_a_search_for_the_guilty(tmp_path):
    refusal = {"status": "skipped", "samples_per_s": None, "error": "precision=bf16 steps aside: it was off."}
    played = Played(tmp_path, changes=lambda task: refusal if task.steps and task.point.settings["precision"] else {})
    assert played.recipe.settings == {"cache": "device", "cuda_graphs": True}
    assert {"settings": {"precision": "bf16"}, "reason": refusal["error"]} in played.recipe.rejected
    assert not any(task.role == "verify" for task in played.tasks)


def test_a_layout_that_lengthens_the_kernels_is_not_tried_again_at_the_price_of_a_compilation(tmp_path):
    def costs(settings):
        return 0, 0, (20 if settings["compile"] else 40) * (1.15 if settings["channels_last"] else 1)

    played = Played(tmp_path, costs)
    assert played.recipe.settings == {"compile": True} and sum("channels_last" in each for each in tried(played)) == 1


def test_the_promise_holds_a_cold_compilation_beside_all_else_that_the_recipes_start_holds(tmp_path):
    """As with CIFAR-10 on an H100, whose start with warm caches is longer than the compiler's cold look."""

    def changes(task):
        is_start = task.tag.startswith("pair") and task.point.settings["compile"]
        return slow_to_start(compile=38)(task) | ({"startup_s": 41} if is_start else {})

    recipe = Played(tmp_path, lambda settings: (0, 0, 20 if settings["compile"] else 40), changes).recipe
    assert (recipe.startup_added_s, recipe.first_startup_added_s) == (40, 40 + 24)


@pytest.mark.parametrize("budget", range(230, 400, 10))
def test_after_a_long_compilation_no_second_one_and_no_probe_takes_the_time_of_the_pairs_or_the_patch(tmp_path, budget):
    """As with DDPM on an H100. A probed process cannot host the other pairs, so another has to compile."""
    hosts = []

    def changes(task):
        if not task.point.settings["compile"] or task.tag.startswith("again"):
            return {}
        if task.tag == "try":
            return {"trial_s": 92, "switch_s": 90} if task.point.settings["fused_optimizer"] is None else {}
        is_warm = any(hosts)
        hosts.append(task.stays)
        return {"trial_s": 36, "startup_s": 31} if not task.continues else {} if is_warm else {"trial_s": 32}

    costs = lambda settings: (0, 0, 20 if settings["compile"] else 40)  # noqa: E731
    played = Played(tmp_path, costs, changes, budget_seconds=budget, forbid="cudnn_benchmark")
    assert played.recipe.pairs == 3 and budget - played.seconds > 36 + 7
    assert not any(row["status"] == "timeout" for row in played.rows.values())


def test_a_validation_that_was_cold_in_one_levers_look_is_no_gain_of_the_next(tmp_path):
    """As with CIFAR-100 on an H100, where the first validation under more workers has to start them."""

    def changes(task):
        return {"validation_ms": 4 if task.purpose == "try cuda_graphs=true" else 2}

    recipe = Played(tmp_path, lambda settings: (0, 1 if settings["cuda_graphs"] else 5, 5), changes).recipe
    assert recipe.settings == {"cuda_graphs": True}
