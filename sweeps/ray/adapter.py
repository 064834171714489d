"""Ray Tune runs the dispatcher's trials, through its searcher, scheduler and callback interfaces."""

import logging
import tempfile
import warnings
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from scalesweep.sweeps.ray.cluster import variables
from scalesweep.sweeps.ray.dispatch import Dispatcher, Started
from scalesweep.sweeps.ray.shipping import Code
from scalesweep.sweeps.ray.trainable import Order, Trial
from scalesweep.trainables.vocabulary.errors import InputError, SweepError

# Tune walks all of an experiment's trials at each event, so a long sweep is a series of experiments.
# Each begins with new actors, which take seconds to warm. This size balances the two costs.
_TRIALS_PER_EXPERIMENT = 2500
_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",  # the record is the checkpoint
}


class _Experiment:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.started: dict[str, Started] = {}  # by Tune's trial id

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its plug-ins, for a resume that is never asked of it


class _Searcher(Searcher):
    def __init__(self, experiment: _Experiment) -> None:
        super().__init__(metric="samples_per_s", mode="max")
        self._experiment = experiment

    def suggest(self, trial_id: str) -> Any:
        dispatcher = self._experiment.dispatcher
        if (started := dispatcher.start()) is None:
            return None if dispatcher.has_work() else Searcher.FINISHED
        self._experiment.started[trial_id] = started
        bundles = [dict(bundle) for bundle in started.placement.bundles]
        return {"order": Order(started.job, bundles, list(map(dispatcher.cluster.selector, started.placement.shapes)))}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass


class _Scheduler(FIFOScheduler):
    """First in, first out, except that a trial whose node has gone is withdrawn."""

    def __init__(self, experiment: _Experiment) -> None:
        super().__init__()
        self._experiment = experiment

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        started, dispatcher = self._experiment.started, self._experiment.dispatcher
        pending = [trial for trial in tune_controller.get_live_trials() if trial.status == "PENDING"]
        stranded = dispatcher.stranded([started[trial.trial_id] for trial in pending])
        for trial in pending:
            if started[trial.trial_id] is stranded:
                tune_controller.stop_trial(trial)
                dispatcher.lose(started.pop(trial.trial_id), "no node was left for it")
        return next((trial for trial in pending if trial.status == "PENDING"), None)


class _Collector(tune.Callback):
    def __init__(self, experiment: _Experiment) -> None:
        self._experiment = experiment

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        # Popped, or Tune would hold every step of every trial.
        self._experiment.dispatcher.finish(self._experiment.started.pop(trial.trial_id), result.pop("outcome"))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if started := self._experiment.started.pop(trial.trial_id, None):
            lines = str(trial.get_pickled_error() or trial.get_error() or "no cause given").strip().splitlines()
            self._experiment.dispatcher.lose(started, lines[-1][:300])


def drive(dispatcher: Dispatcher, code: Code) -> None:
    for name in ("ray.tune", "ray.air", "ray.train"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    slots, threads = dispatcher.nodes.slots(), dispatcher.cluster.users_threads()
    while dispatcher.has_work():
        experiment = _Experiment(dispatcher)
        with (
            variables(_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(max(1, slots))}),
            tempfile.TemporaryDirectory(prefix="scalesweep-tune-", ignore_cleanup_errors=True) as scratch,
            warnings.catch_warnings(action="ignore"),
        ):
            tuner = tune.Tuner(
                tune.with_parameters(Trial, code=code, threads=threads),
                tune_config=tune.TuneConfig(
                    search_alg=_Searcher(experiment),
                    scheduler=_Scheduler(experiment),
                    num_samples=max(_TRIALS_PER_EXPERIMENT, 10 * slots),
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                ),
                run_config=tune.RunConfig(
                    storage_path=scratch,
                    verbose=0,
                    callbacks=[_Collector(experiment)],
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            )
            try:
                tuner.fit()
            except Exception as error:
                cause: BaseException | None = error
                while cause and not isinstance(cause, InputError | SweepError):  # Tune wraps what a plug-in raises
                    cause = cause.__cause__ or cause.__context__
                raise cause or error from None
        for started in experiment.started.values():
            dispatcher.lose(started, "Tune ended without its result")
