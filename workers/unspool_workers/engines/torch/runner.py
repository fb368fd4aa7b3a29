"""Running a transformers model on groups of rows.

The model sees one left-padded batch, and makes its own masks. Only its attention is split: that is
called once for each group, on that group's columns. So the weights are read once in a step, and no
row pays for the longest. A model whose attention cannot be split runs once for each group.
"""

import inspect
import sys
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from unspool_workers.engines.torch.group import Group, Row
from unspool_workers.engines.torch.vision import ImageInput

_SPLIT = "unspool_"  # comes before the name of the attention that is split


class _Parts(list[Tensor]):
    """One layer's keys or values, as a tensor for each group."""

    def to(self, device: torch.device) -> "_Parts":
        """Models call this when a layer reads another layer's keys."""
        return self


class _Layer(DynamicLayer):
    """Writes one layer's new keys and values into the last columns of the groups' own tensors."""

    def __init__(self, keys: Sequence[Tensor], values: Sequence[Tensor], width: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keys, self._values, self._width = keys, values, width

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self._width += key_states.shape[2]
        self.keys = _write(self._keys, key_states)
        self.values = _write(self._values, value_states)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._width


def _write(parts: Sequence[Tensor], new: Tensor) -> Any:
    for part, rows in zip(parts, new.split([len(part) for part in parts]), strict=True):  # type: ignore[no-untyped-call]
        part[:, :, -new.shape[2] :] = rows
    return parts[0] if len(parts) == 1 else _Parts(parts)


def _attend(
    name: str, layer: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    if name == "eager":  # each model's module has its own
        attend = sys.modules[type(layer).__module__].eager_attention_forward
    else:
        attend = ALL_ATTENTION_FUNCTIONS[name]
    if not isinstance(key, _Parts):
        return attend(layer, query, key, value, attention_mask, **options)
    outputs, start = [], 0
    for keys, values in zip(key, value, strict=True):
        rows = slice(start, start := start + len(keys))
        mask = None if attention_mask is None else attention_mask[rows, :, :, -keys.shape[2] :]
        outputs.append(attend(layer, query[rows], keys, values, mask, **options)[0])
    return torch.cat(outputs), None


for _name in ("sdpa", "eager"):
    AttentionInterface.register(_SPLIT + _name, partial(_attend, _name))
    AttentionMaskInterface.register(_SPLIT + _name, ALL_MASK_ATTENTION_FUNCTIONS[_name])


class Runner:
    @torch.inference_mode()
    def __init__(self, model: Any) -> None:
        # cuDNN is several times slower than torch's other kernels when lengths change at each step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._model, self._device = model, model.device
        takes = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"
        self._last_logits_only = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self.layout = self._find_layout()
        self.cell_bytes = sum(t.shape[1] * t.shape[3] * t.element_size() for t in self.layout)
        self.splits_attention = self._try_splitting()

    def run(self, groups: Sequence[Group], count: int) -> Tensor:
        """Write each row's next `count` tokens to its group, and return the last one's logits.

        The groups do not advance, so a step that fails later can be run again.
        """
        if self.splits_attention or len(groups) == 1:
            return self._run_together(groups, count)[:, -1].float()
        return torch.cat([self.run([group], count) for group in groups])

    def prefill(
        self, group: Group, count: int, image: ImageInput | None, keeps_all_logits: bool
    ) -> Tensor:
        """Like `run`, but gives [rows, tokens, vocabulary]. `image` is a lone row's next piece."""
        return self._run_together([group], count, image, keeps_all_logits)

    def _run_together(
        self,
        groups: Sequence[Group],
        count: int,
        image: ImageInput | None = None,
        keeps_all_logits: bool = False,
    ) -> Tensor:
        rows = [row for group in groups for row in group.rows]
        width = max(group.width for group in groups)
        views = list(zip(*(group.views(count) for group in groups), strict=True))
        cache = DynamicCache()
        cache.layers = [_Layer(*pair, width) for pair in zip(views[::2], views[1::2], strict=True)]
        given = torch.tensor(
            [
                [row.held, row.position_shift if row.images else 0, *_next(row, count)]
                for row in rows
            ],
            device=self._device,
        )
        places = given[:, :1] + torch.arange(-width, count, device=self._device)
        ids, positions = given[:, 2:].contiguous(), places[:, width:].clamp(min=0) + given[:, 1:2]
        options: dict[str, Any] = {} if keeps_all_logits else dict(self._last_logits_only)
        if image:
            ids = image.ids.to(self._device)
            positions = image.positions.to(self._device) + positions[0, 0]
            for name, tensor in image.tensors.items():
                dtype = self._model.dtype if tensor.is_floating_point() else None
                options[name] = tensor.to(self._device, dtype)
        return self._call(ids, places >= 0, positions, cache, **options)

    def _call(
        self, ids: Tensor, mask: Tensor, positions: Tensor, cache: DynamicCache, **options: Any
    ) -> Tensor:
        logits: Tensor = self._model(
            input_ids=ids,
            attention_mask=mask.long(),
            position_ids=positions,
            use_cache=True,
            **{self._cache_argument: cache},
            **options,
        ).logits
        return logits

    def _find_layout(self) -> list[Tensor]:
        """Run one token, to see the shapes in which each layer stores its keys and values."""
        cache: Any = DynamicCache()
        zero = torch.zeros(1, 1, dtype=torch.long, device=self._device)
        self._call(zero, zero == 0, zero, cache)
        stored = [each for layer in cache.layers for each in (layer.keys, layer.values)]
        if not stored or any(each is None or each.shape[::2] != (1, 1) for each in stored):
            raise ValueError("it does not keep one key and one value for each token")
        return [each.new_empty(0, each.shape[1], 0, each.shape[3]) for each in stored]

    def _try_splitting(self) -> bool:
        """Switch the model to split attention, if it works with that. Return whether it does.

        It fails on a model that has attention code of its own, or computes on the cached keys.
        """
        config = self._model.config.get_text_config()
        name = config._attn_implementation.removeprefix(_SPLIT)
        groups = [Group(self.layout), Group(self.layout)]
        for held, group in enumerate(groups):
            group.fill([Row(None, array("i", [0, 0]), held)], [[]], 2)
        try:
            config._attn_implementation = _SPLIT + name
            self._run_together(groups, 1)
        except Exception:
            config._attn_implementation = name
            return False
        return True


def _next(row: Row, count: int) -> list[int]:
    padding = min(max(-row.held, 0), count)
    return [0] * padding + row.ids[max(row.held, 0) : max(row.held + count, 0)].tolist()
