"""What modules keep through `get_extra_state`, which is neither a weight nor a buffer."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from megatrain.topology import Topology

_KEY = "_extra_state"


class ExtraState:
    """Keyed as in a `state_dict`. `stage_of` gives the stage whose copy of a module counts."""

    def __init__(
        self, model: nn.Module, topology: Topology, stage_of: Callable[[str], int]
    ) -> None:
        self._topology, self._stage_of = topology, stage_of
        self._modules = {
            path: module
            for path, module in model.named_modules(remove_duplicate=False)
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def gathered(self) -> dict[str, Any]:
        """Collective. On rank 0 the first replica's, and elsewhere nothing that counts."""
        topology = self._topology
        if not self._modules or topology.data.rank or topology.tensor.rank:
            return {}
        own = {
            _name(path): module.get_extra_state()
            for path, module in self._modules.items()
            if self._stage_of(path) == topology.pipe.rank
        }
        return {k: v for stage in topology.pipe.all_gather_trees(own) for k, v in stage.items()}

    def load(self, saved: Mapping[str, Any]) -> None:
        for path, module in self._modules.items():
            if _name(path) in saved:
                module.set_extra_state(saved[_name(path)])


def _name(path: str) -> str:
    return f"{path}.{_KEY}".lstrip(".")
