"""The count is right, or the run says that it does not know. Each forward pass takes 20 ms."""

import pytest

from support import assert_rate

gpu = pytest.mark.gpu
LONGER = {"min_seconds": 0.6, "max_seconds": 1.5}


def test_accumulation_without_a_loader_and_its_tokens(script):
    outcome = script(
        """
        model = nn.Sequential(nn.Embedding(9, 4), Net()).to(device)
        optimizer = sgd(model)
        while True:
            for _ in range(4):
                model(torch.randint(9, (6, 10), device=device)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
        probe=True,
    )
    assert_rate(outcome, 6 / 0.02)
    figures = outcome.figures
    assert (figures["batch_per_gpu"], figures["accumulate"], figures["global_batch"]) == (6, 4, 24)
    assert figures["tokens_per_s"] == pytest.approx(10 * figures["samples_per_s"])
    assert (figures["input"], figures["transfer"], figures["bottleneck"]) == (None, None, "compute")


def test_a_stream_without_a_length(script):
    outcome = script(
        """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return itertools.repeat(torch.rand(4))
        train(batches=iter(DataLoader(Stream(), 4)))
        """,
        probe=True,
    )
    assert_rate(outcome, 4 / 0.02)
    assert "probes_failed" not in outcome.flags and outcome.figures["epoch_samples"] is None


def test_an_agents_choices_are_no_batches_given_up(script):
    outcome = script(
        """
        optimizer = sgd(model := Net())
        while True:
            action = model(torch.rand(1, 4)).argmax()
            model(torch.rand(4, 4)).mean().backward()
            optimizer.step()
        """
    )
    assert_rate(outcome, 4 / 0.04)
    assert "skipped_batches" not in outcome.flags


def test_validation_under_autocast_is_no_training(script):
    outcome = script(
        """
        optimizer = sgd(model := Net())
        for step in itertools.count():
            with torch.autocast(device, torch.bfloat16):
                with torch.no_grad():
                    model(torch.rand(50, 4))
                loss = model(torch.rand(4, 4)).mean()
            loss.backward()
            optimizer.step()
        """
    )
    assert_rate(outcome, 4 / 0.04)
    assert "skipped_batches" not in outcome.flags


@pytest.mark.parametrize("source", ["loader()", "itertools.repeat(torch.rand(4, 4))"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_batches_given_up_after_running_out_of_memory_do_not_count(script, source, when):
    outcome = script(
        f"""
        optimizer = sgd(model := Net())
        for number, batch in enumerate({source}):
            try:
                loss = model(batch).mean()
                if {when == "after"}:
                    loss.backward()
                if number % 3 == 2:
                    raise torch.cuda.OutOfMemoryError
                if {when == "before"}:
                    loss.backward()
                optimizer.step()
            except torch.cuda.OutOfMemoryError:
                pass
            optimizer.zero_grad()
        """,
        measure=LONGER,
    )
    assert outcome.figures["samples_per_s"] == pytest.approx(4 * outcome.figures["steps_per_s"])
    assert outcome.figures["step_ms"] == pytest.approx(30, rel=0.02) and "skipped_batches" in outcome.flags


def test_an_optimizer_that_wraps_another_takes_one_step(script):
    outcome = script(
        """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.Sequential(Net(4, 4), Net(4, 4), Net()))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        torch.manual_seed(dist.get_rank())
        for batch in loader():
            model(batch).mean().backward()
            optimizer.step()
        """,
        gpus=2,
    )
    assert_rate(outcome, 8 / 0.06)
    assert outcome.figures["global_batch"] == 8


def test_a_compiled_optimizer_step(script):
    outcome = script(
        """
        optimizer = torch.optim.Adam((model := Net()).parameters())
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for batch in loader():
            optimizer.zero_grad()
            model(batch).mean().backward()
            step()
        """
    )
    assert_rate(outcome, 4 / 0.02)
    assert (outcome.figures["global_batch"], outcome.figures["compile"]) == (4, False)


def test_weights_updated_by_hand_on_sequences_whose_time_comes_first(script):
    outcome = script(
        """
        class Words(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.recur, self.read = nn.Embedding(9, 4), nn.GRU(4, 4), Net()

            def forward(self, words):
                return self.read(self.recur(self.embed(words))[0])

        model = Words().to(device)
        while True:
            model.zero_grad()
            model(torch.randint(9, (3, 5), device=device)).square().mean().backward()
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-0.01)
        """
    )
    assert_rate(outcome, 5 / 0.02)
    assert outcome.figures["tokens_per_s"] == pytest.approx(3 * outcome.figures["samples_per_s"])


@pytest.mark.parametrize("source", ["loader()", "itertools.repeat(torch.rand(4, 4))"])
def test_a_gan_whose_generator_steps_less_often(script, source):
    outcome = script(
        f"""
        critic, maker = Net(), nn.Linear(2, 4).to(device)
        optimizers = sgd(critic), sgd(maker)
        for number, real in enumerate({source}):
            fake = maker(torch.rand(4, 2, device=device))
            optimizers[0].zero_grad()
            (critic(real).mean() - critic(fake.detach()).mean()).backward()
            optimizers[0].step()
            if number % 2:
                optimizers[1].zero_grad()
                critic(fake).mean().backward()
                optimizers[1].step()
        """,
        measure=LONGER,
    )
    assert outcome.figures["samples_per_s"] == pytest.approx(4 * outcome.figures["steps_per_s"])
    assert outcome.figures["step_ms"] == pytest.approx(50, rel=0.02) and "skipped_batches" not in outcome.flags


@pytest.mark.parametrize("_", ["cpu", pytest.param("cuda", marks=gpu)])
def test_a_fused_optimizer_that_a_scaler_skips_on_the_device(script, _):
    outcome = script(
        """
        optimizer = torch.optim.Adam((model := Net()).parameters(), fused=True)
        scaler = torch.amp.GradScaler(device)
        for number, batch in enumerate(loader()):
            optimizer.zero_grad()
            scaler.scale(model(batch).mean()).backward()
            if number % 2:
                model.weight.grad.fill_(float("inf"))
            scaler.step(optimizer)
            scaler.update(1.0)
        """
    )
    assert_rate(outcome, 4 / 0.02)
    assert outcome.figures["fused_optimizer"] and "skipped_steps" in outcome.flags


def test_a_batch_that_cannot_be_seen_is_not_guessed(script):
    code = """
        weight = torch.ones(3, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1e-3)
        while True:
            time.sleep(0.02)
            weight.sum().backward()
            optimizer.step()
        """
    unknown = script(code)
    assert unknown.status == "invalid" and "grid.batch_per_gpu" in unknown.error
    assert_rate(script(code, batch_per_gpu=5), 5 / 0.02)


@pytest.mark.parametrize("longer", [40, 40_000])
def test_both_loaders_of_a_zipped_step_count_after_cycle_has_kept_their_batches(script, longer):
    outcome = script(
        f"""
        optimizer = sgd(model := Net())
        for few, many in zip(itertools.cycle(loader(4, 12)), itertools.cycle(loader(8, {longer}))):
            (model(few).mean() + model(many).mean()).backward()
            optimizer.step()
        """,
        measure=LONGER,
    )
    assert_rate(outcome, 12 / 0.04)


def test_a_loader_that_the_script_stops_using_no_longer_counts(script):
    outcome = script(
        """
        optimizer = sgd(model := Net())
        for few, many in itertools.zip_longest(loader(4, 12), loader(8, 40_000)):
            model(many if few is None else torch.cat([few, many])).mean().backward()
            optimizer.step()
        """,
        measure=LONGER,
    )
    assert outcome.steps[0]["samples"][2:6] == [12, 8, 8, 8]


def test_a_model_that_is_given_arrays(script):
    outcome = script(
        """
        import numpy
        class Arrays(Net):
            def forward(self, users, rows):
                return super().forward(torch.tensor(rows).float())
        optimizer = sgd(model := Arrays())
        while True:
            model(numpy.arange(6), numpy.ones((6, 4))).mean().backward()
            optimizer.step()
        """
    )
    assert_rate(outcome, 6 / 0.02)


@pytest.mark.parametrize(("batches", "passes"), [("itertools.repeat(torch.rand(4, 4))", 1), ("loader(4, 4000)", 5)])
def test_each_pass_of_lbfgs_counts_and_each_batch_once(script, batches, passes):
    code = f"""
        model = Net()
        optimizer = torch.optim.LBFGS(model.parameters(), 1e-3, 5, 99, 0, 0)
        for x in {batches}:
            def closure():
                optimizer.zero_grad()
                (loss := model(x).exp().mean()).backward()
                return loss
            optimizer.step(closure)
        """
    assert_rate(script(code, measure=LONGER), 4 / 0.02 / passes)


WITHOUT_A_LOADER = {
    "an actor beside a critic": ("actor(torch.rand(1, 4)); loss = model(torch.rand(8, 4)).mean()", 8, 2),
    "a model that is fed its results": (
        "x = torch.rand(8, 4); [model(x), loss := model(x + model(x).mean()).mean()]",
        8,
        3,
    ),
    "a wrapper that is made at each step": ("loss = nn.Sequential(model)(torch.rand(8, 4)).mean()", 8, 1),
    "points inside and on the edge": ("loss = model(torch.rand(8, 4)).mean() + model(torch.rand(2, 4)).mean()", 10, 2),
}


@pytest.mark.parametrize("name", WITHOUT_A_LOADER)
def test_the_samples_of_several_calls(script, name):
    line, samples, calls = WITHOUT_A_LOADER[name]
    code = f"actor, optimizer = Net(), sgd(model := Net())\nwhile True:\n {line}\n loss.backward()\n optimizer.step()"
    outcome = script(code)
    assert_rate(outcome, samples / 0.02 / calls)
    assert "skipped_batches" not in outcome.flags


@pytest.mark.parametrize("sizes", ["(8, 8)", "(3, 5 + step % 7)"], ids=["two views", "sequences one by one"])
def test_but_not_where_their_rows_may_be_no_samples(script, sizes):
    code = "optimizer = sgd(model := Net())\nfor step in itertools.count():\n"
    code += f" sum(model(torch.rand(rows, 4)).mean() for rows in {sizes}).backward()\n optimizer.step()"
    assert "several times" in script(code).error
