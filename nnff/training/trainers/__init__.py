"""One `Trainer` per optimizer. Each turns a batch of frames into new parameters."""

from nnff.training.plan import Plan
from nnff.training.trainers.base import Trainer
from nnff.training.trainers.ekf import EKFTrainer, FineTuningTrainer
from nnff.training.trainers.gradient import AdamTrainer, BPMTrainer
from nnff.training.trainers.rlekf import RLEKFTrainer

TRAINER_TYPES: dict[str, type[Trainer]] = {
    "ekf": EKFTrainer,
    "rlekf": RLEKFTrainer,
    "bpm": BPMTrainer,
    "adam": AdamTrainer,
}


def get_trainer_type(optimizer: str, is_fine_tuning: bool = False) -> type[Trainer]:
    return FineTuningTrainer if is_fine_tuning else TRAINER_TYPES[optimizer]


def create_trainer(plan: Plan) -> Trainer:
    """Allocate the optimizer, including its covariance."""
    return get_trainer_type(plan.settings.optimizer, plan.is_fine_tuning)(plan)
