"""What the script makes anew at each epoch's end. What a lever keeps of that is lost then, which no window may meet."""

import contextlib
import weakref

from scalesweep.trainables.data.watch import Watch
from scalesweep.trainables.live.run import Run

_ROWS = 64  # of each table, that are compared


def matters(run: Run) -> bool:
    """To a tuning, and to a rate that was measured with a cache."""
    return run.job.stays or run.job.asked("cache") not in (None, "none")


class Renewal:
    def __init__(self, run: Run) -> None:
        """Make it just before an epoch ends, while batches are replayed: reading may change a dataset too."""
        self._iterations, self._watch = run.iterations, None
        with contextlib.suppress(Exception):  # a stream has no rows, and is not cached
            loader = run.iterations.loader()
            self._loader, self._dataset, watch = weakref.ref(loader), loader.dataset, Watch(loader, [])
            self._picked = range(0, watch.lengths[0], 1 + watch.lengths[0] // _ROWS)
            self._rows, self._watch = watch.rows(self._picked), watch

    def found(self) -> set[str]:
        """The levers whose work would not have lasted."""
        loader, watch = self._iterations.loader(), self._watch
        if not watch or loader is None:
            return set()
        with contextlib.suppress(Exception):  # its rows may be gone
            is_seen_alike = loader.persistent_workers or (watch.holds() and watch.rows(self._picked) == self._rows)
            if loader.dataset is self._dataset and is_seen_alike:
                return set() if loader is self._loader() else {"persistent_workers"}
        return {"cache", "persistent_workers"}
