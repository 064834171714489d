"""What a line's time can go to."""

import enum


class Part(str, enum.Enum):  # noqa: UP042  (a watched script's Python may be 3.10)
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    BATCHING = "batching"  # the DataLoader's own work, and waiting for its workers
    LOADING = "loading"
    COMPILING = "compiling"
    EXCHANGE = "exchange"  # between ranks, by the user's own call
    LOOP = "loop"  # a forward pass made of one line that runs many times
    VALIDATION = "validation"
    CHECKPOINT = "checkpoint"
    OTHER = "other"


EXPECTED = (Part.FORWARD, Part.BACKWARD, Part.OPTIMIZER, Part.BATCHING)  # a breakdown, and never a finding
