"""Fifteen public training scripts, and how each is started. They and their data are not part of this project.

The classic set: pytorch/examples (77f55b9), kuangliu/pytorch-cifar (49b7aa9), karpathy/minGPT (37baab7) and
karpathy/nanoGPT (3adf61e1). The modern set: examples of Accelerate (16cb6eb80), PEFT (5d602fdbf), timm (aa4b5850c),
Lightning (7f0c3436c) and PyG (5c6461b23), weiaicunzai/pytorch-cifar100 (11d8418f4) and zoubohao's DDPM (54532d61d).
Each has data of the usual shape in its folder, and a folder `jpegs` is laid out as ImageNet is.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

from scalesweep.sweeps.config import spec
from scalesweep.trainables.process import cards
from scalesweep.trainables.process.node import Node
from scalesweep.trainables.process.trial import run_trial
from scalesweep.trainables.vocabulary.job import NodeShare

GPU = bool(cards.count())
_node = functools.cache(Node)


def trial(arguments, grid, seconds, **how):
    """One trial of a script in the working directory, without Ray. Its figures include its settings."""
    measure, device = {"min_seconds": seconds, "max_seconds": 1.5 * seconds}, "cuda" if GPU else "cpu"
    sweep = spec.load({"command": f"python {arguments}", "grid": grid, "measure": measure}, {})
    job = replace(sweep.job(sweep.points[0], device, 1), **how)
    outcome = run_trial(job, [_node()], [NodeShare(cards=("0",) if GPU else ())])
    return replace(outcome, figures={**job.settings, **outcome.figures, "device": device})


class Script(NamedTuple):
    folder: str
    command: str  # what follows `python`
    batch: int  # its own
    on_gpu: str = ""
    on_cpu: str = ""
    batch_option: str = ""  # for one that has no DataLoader
    backwards: int = 1  # in a step

    def arguments(self):
        return f"{self.command} {self.on_gpu if GPU else self.on_cpu}".strip()


SMALL_GPT = "--device=cpu --compile=False --n_layer=2 --n_embd=48 --block_size=32 --eval_iters=2"
SCRIPTS = {
    "mnist": Script("examples/mnist", "main.py", 64),
    "vae": Script("examples/vae", "main.py", 128),
    "dcgan": Script(
        "examples/dcgan",
        "main.py --dataset folder --dataroot ../../jpegs/train",
        64,
        "--accel",
        "--ngf 8 --ndf 8",
        backwards=3,
    ),
    "imagenet": Script("examples/imagenet", "main.py ../../jpegs", 256, "-a resnet50", "-a resnet18"),
    "lstm": Script("examples/word_language_model", "main.py", 20, "--accel", batch_option="--batch_size"),
    "cifar": Script("pytorch-cifar", "made_up_data.py", 128),
    "mingpt": Script("minGPT", "chargpt.py", 64),
    "nanogpt": Script("nanoGPT", "train.py config/train_shakespeare_char.py", 64, "", SMALL_GPT, "--batch_size"),
}
VIT = "--model vit_small_patch16_224 --opt adamw --lr 5e-4 --weight-decay 0.05 --sched cosine --epochs 150"
VIT += " --warmup-epochs 5 --reprob 0.5 --remode pixel --batch-size 256 --amp -j 4"
MODERN = {
    "bert": Script("bert", "nlp_example.py", 16),
    "lora": Script("lora", "olora_finetuning.py --base_model facebook/opt-350m --num_epochs 8", 16),
    "timm": Script("timm", f"train.py --data-dir jpegs {VIT}", 256),
    "gan": Script("gan", "generative_adversarial_net.py", 32, backwards=2),
    "pna": Script("pna", "examples/pna.py", 128),
    "cifar100": Script("cifar100", "made_up_data.py -net vgg16", 128, "-gpu"),
    "ddpm": Script("ddpm", "made_up_data.py", 80),
}
