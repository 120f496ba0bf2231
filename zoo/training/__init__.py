"""Fine-tuning: `train`, and the pure functions that it is made of, for a loop of your own."""

from zoo.layers.packs import Batch
from zoo.training.data import Dropped, Packs, read_packs
from zoo.training.loop import train
from zoo.training.losses import loss
from zoo.training.methods import combine, split
from zoo.training.result import Training
from zoo.training.steps import Progress, step

__all__ = [
    "Batch",
    "Dropped",
    "Packs",
    "Progress",
    "Training",
    "combine",
    "loss",
    "read_packs",
    "split",
    "step",
    "train",
]
