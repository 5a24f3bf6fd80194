"""What the Trainer itself keeps in a checkpoint."""

import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from megatrain.trainer.metrics_file import Record, evaluation_of

STATE_NAME = "megatrain.trainer"


def new_run_id() -> str:
    return secrets.token_hex(8)


@dataclass
class RunState:
    """The latest step's record, whether its evaluation is still to come, and the run's identity.

    `data` identifies the training data. `whole_folders` is set in a run that was begun before the
    splits of a dataset's folder were told apart, and that must go on with the files that it had.
    """

    record: Record = field(default_factory=dict)
    evaluation_due: bool = False
    run_id: str = field(default_factory=new_run_id)
    data: dict[str, int] = field(default_factory=dict)
    whole_folders: bool = False

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({"whole_folders": True, **state})

    def is_ahead_of(self, logged: Record) -> bool:
        """A step is saved before it is evaluated and logged, and a job may die in between."""
        step = self.record["step"]
        if logged.get("step") == step:
            return self.evaluation_due and not evaluation_of(logged)
        return logged.get("step") == step - 1
