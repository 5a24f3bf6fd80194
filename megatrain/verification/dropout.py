"""Turns off every kind of torch's dropout, and leaves the model in training mode."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from megatrain.ops import TunedPath

_LAYERS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout)
# Each function's rate: its name, and the places among the arguments where it may stand.
_RATES: dict[Any, tuple[str, tuple[int, ...]]] = {
    **dict.fromkeys((*_LAYERS, F.feature_alpha_dropout), ("p", (1,))),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), ("dropout", (5, 6))),
    F.scaled_dot_product_attention: ("dropout_p", (4,)),
    F.multi_head_attention_forward: ("dropout_p", (10,)),
}


def _without(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The arguments with a rate of 0; None if they have no rate above it."""
    name, places = _RATES.get(func, ("", ()))
    rates = [at for at in places if at < len(args) and type(args[at]) is float and args[at]]
    if not (rates or kwargs.get(name)):
        return None
    args = [0.0 if at in rates else value for at, value in enumerate(args)]
    return args, {key: 0.0 if key == name else value for key, value in kwargs.items()}


class NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (changed := _without(func, args, kwargs or {})) is None:
            return self._go_on(func, types, args, kwargs or {})
        with self:  # A new call, so that a split tensor's own rule sees the new rate too.
            return func(*changed[0], **changed[1])

    @staticmethod
    def drops(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        return _without(func, args, kwargs) is not None and kwargs.get("training", True)

    def _go_on(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


class TunedPathWithoutDropout(NoDropout, TunedPath):
    _go_on = TunedPath.__torch_function__

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.changes += self.drops(func, args, kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def in_compiled_code(self, func: Any) -> Any:
        usual = super().in_compiled_code(func)

        def without_dropout(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = _without(func, args, kwargs) or (args, kwargs)
            return usual(*args, **kwargs)

        return without_dropout if func in _RATES else usual
