"""Fine-tuning Inception v3, with its auxiliary loss, on JPEG files."""

from scalesweep.trainables import Workload
from scalesweep.trainables.workloads import classifier


def build(freeze: bool = False, folder: str | None = None, images: int = 100_000) -> Workload:
    workload = classifier.build("inception_v3", folder, images)
    if freeze:
        for name, parameter in workload.model.named_parameters():
            parameter.requires_grad = name.startswith(("fc.", "AuxLogits.fc."))
    return workload
