"""The training loop: stages, ranks and checkpoints."""

from paramreg.training import events
from paramreg.training.distributed import ranks as ranks
from paramreg.training.distributed.launching import launch
from paramreg.training.distributed.ranks import PeerLost, from_first_rank
from paramreg.training.events import StopTraining
from paramreg.training.exporting import export_program
from paramreg.training.loop.stopping import Interrupted
from paramreg.training.models.growth import keeps_model
from paramreg.training.settings import Data, Precision, Shard, Stage, Train, WarmStart
from paramreg.training.task import Batches, Dataset, Task
from paramreg.training.trained import TrainedModel
from paramreg.training.trainer import StagePlan, Trainer

__all__ = [
    "Batches",
    "Data",
    "Dataset",
    "Interrupted",
    "PeerLost",
    "Precision",
    "Shard",
    "Stage",
    "StagePlan",
    "StopTraining",
    "Task",
    "Train",
    "TrainedModel",
    "Trainer",
    "WarmStart",
    "events",
    "export_program",
    "from_first_rank",
    "keeps_model",
    "launch",
]
