"""Traces a function once and replays its graph, so that a step costs no Python per layer.

torch-xla has no public call for this. These are the ones that its own torch.compile bridge uses.
"""

import threading
from collections.abc import Callable, Iterable, Sequence

import torch
import torch_xla
from torch import Tensor
from torch_xla.utils.buffer_donor_context import alias_with_buffer_donor_config

_XLAC = torch_xla._XLAC
_compiling = threading.Lock()  # ranks may be threads, and the switch for aliasing is global


class Program:
    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        examples: Sequence[Tensor],
        device: torch.device,
        states: Iterable[list[Tensor]] = (),
    ) -> None:
        """Compiles without running. `function` takes tensors like the examples, and may replace entries of `states`.

        The graph writes a replaced entry into the old one's memory.
        """
        self._device = device
        torch_xla.sync(wait=True)  # or pending work would become part of this graph
        self._given = [torch.zeros_like(example).to(device) for example in examples]
        places = [(holder, index) for holder in (self._given, *states) for index in range(len(holder))]
        before = [holder[index] for holder, index in places]
        try:
            results = list(function(*self._given))
            changed = [n for n, (holder, index) in enumerate(places) if holder[index] is not before[n]]
            self._updates = [places[n] for n in changed]
            outputs = [holder[index] for holder, index in self._updates] + results
        finally:
            for (holder, index), tensor in zip(places, before, strict=True):
                holder[index] = tensor

        place_of = {_XLAC._xla_get_tensor_id(tensor): place for tensor, place in zip(before, places, strict=True)}
        ids, values = _XLAC._get_tensors_xla_device_data_node(outputs)
        self._inputs = [place_of.get(each) or ([value], 0) for each, value in zip(ids, values, strict=True)]
        for n in changed:
            _XLAC._set_buffer_donation(before[n], True)
        try:
            with _compiling, alias_with_buffer_donor_config():
                self._hash = _XLAC._get_graph_hash(outputs)
                _XLAC._xla_warm_up_cache(outputs, [])
        finally:
            for n in changed:
                _XLAC._set_buffer_donation(before[n], False)
            _XLAC._clear_pending_irs(str(device))

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        """Host tensors in and out."""
        self._given[:] = [argument.to(self._device) for argument in arguments]
        outputs = _XLAC._run_cached_graph(self._hash, [holder[index] for holder, index in self._inputs])
        for (holder, index), tensor in zip(self._updates, outputs, strict=False):
            holder[index] = tensor
        return [output.cpu() for output in outputs[len(self._updates) :]]
