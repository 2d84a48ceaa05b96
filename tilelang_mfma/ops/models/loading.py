"""Loads a model from a folder or the hub, with a quantised checkpoint's weights as stored.

`from_pretrained` picks its quantizer by the config's `quant_method`. So for one load, that config
is wrapped in ours. `transformers` then loads the plain tensors, and `StoredQuantizer` the others.
"""

from __future__ import annotations

import copy
import inspect
import os
import re
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilelang_mfma import ops
from tilelang_mfma.ops.models import placement, schemes
from tilelang_mfma.ops.models.fallbacks import Unserved
from tilelang_mfma.ops.models.slots import Slot

METHOD = "tilelang_mfma"
_HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "proxies", "revision", "token"}
_HUB_OPTIONS |= {"subfolder", "trust_remote_code"}
_CACHE_SCALES = r"\.[qkv]_(scale|zero_point)$"


def load(name: str | os.PathLike[str], model_class: Any = None, **options: Any) -> Any:
    if options.get("output_loading_info"):
        raise ValueError("output_loading_info is set, but only the model is returned: drop it")
    hub = {key: value for key, value in options.items() if key in _HUB_OPTIONS}
    config = options.get("config") or name
    if not isinstance(config, transformers.PreTrainedConfig):
        config = transformers.AutoConfig.from_pretrained(config, **hub)
    settings = _settings_of(config)
    if settings.get("quant_method") in schemes.METHODS and "quantization_config" not in options:
        schemes.check_model(settings)
        options["config"] = config = copy.deepcopy(config)
        config.quantization_config = {"quant_method": METHOD, "settings": settings}
        # Given a config, `from_pretrained` no longer takes changes to it.
        own = {"dtype", *inspect.signature(transformers.PreTrainedModel.from_pretrained).parameters}
        config.update(
            {k: options.pop(k) for k in [*options] if k not in own and hasattr(config, k)}
        )
    return (model_class or _class_of(config)).from_pretrained(name, **options)


def _settings_of(config: Any) -> schemes.Settings:
    for owner in (config, config.get_text_config(decoder=True)):
        if settings := getattr(owner, "quantization_config", None):
            return dict(settings)
    return {}


def _class_of(config: Any) -> Any:
    name = next(iter(config.architectures or ()), None)
    if name is None or not hasattr(transformers, name):
        raise ValueError(
            f"the checkpoint's architecture is {name}, which transformers lacks: pass a "
            "model_class, such as transformers.AutoModelForCausalLM"
        )
    return getattr(transformers, name)


def departures(model: nn.Module) -> list[Unserved]:
    """Lists where a model that we loaded does not compute as its checkpoint asks."""
    quantizer = getattr(model, "hf_quantizer", None)
    return quantizer.departures if isinstance(quantizer, StoredQuantizer) else []


@register_quantization_config(METHOD)
class StoredConfig(QuantizationConfigMixin):
    """Wraps a checkpoint's `quantization_config` while it loads."""

    def __init__(self, quant_method: Any, settings: schemes.Settings) -> None:
        self.quant_method, self.settings = quant_method, settings


@register_quantizer(METHOD)
class StoredQuantizer(HfQuantizer):
    """Loads a checkpoint's quantised layers into `QuantizedWeight`s, one at a time."""

    quantization_config: StoredConfig
    is_trainable = is_compileable = True  # Adapters and plain parameters can be trained.

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "a quantised checkpoint cannot be sharded as it loads: pass a device_map instead"
            )
        self.files = [os.path.abspath(file) for file in kwargs["checkpoint_files"]]
        settings, tensors = self.quantization_config.settings, self._tensors()
        layers, renamer = placement.quantized_layers(tensors), placement.Renamer(model)
        placed = placement.place(layers, tensors, renamer, model.all_tied_weights_keys)
        self.slots = [Slot(model, target, placed, settings, tensors) for target in placed]
        self.departures = [Unserved(s.name, s.departure) for s in self.slots if s.departure]
        self.departures += [Unserved("attention", d) for d in schemes.departures_of_model(settings)]
        self.stored_keys = {key: renamer.renamed(key) for s in self.slots for key in s.kept_keys}
        for slot in self.slots:
            slot.vacate()
        ours = (renamer.converted(key) for layer in layers for key in layer.keys.values())
        _ignore(model, "unexpected", _CACHE_SCALES, *{_for_any_layer(key) for key in ours})
        _ignore(model, "missing", *(f"^{re.escape(target)}$" for target in placed))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        tensors = self._tensors()
        while self.slots:
            self.slots.pop().fill(tensors)
        model.config.quantization_config = self.quantization_config.settings
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Saves in the checkpoint's format, by copying the quantised layers from its files."""
        modules = model.named_modules()
        ours = {name for name, module in modules if isinstance(module, ops.QuantizedWeight)}
        state = {k: v for k, v in model.state_dict().items() if k.rpartition(".")[0] not in ours}
        tensors = self._tensors()
        kept = self.stored_keys | {key: key for key in tensors if re.search(_CACHE_SCALES, key)}
        return {name: tensors[key].clone() for key, name in kept.items()} | state, {}

    def _tensors(self) -> dict[str, Tensor]:
        """Maps the checkpoint's files into memory. A tensor is read when it is used."""
        return {key: t for file in self.files for key, t in load_state_dict(file).items()}


def _for_any_layer(key: str) -> str:
    return re.sub(r"\d+", r"\\d+", re.escape(key)) + "$"


def _ignore(model: Any, kind: str, *patterns: str) -> None:
    """Keeps these missing or unexpected keys out of the report on the load."""
    name = f"_keys_to_ignore_on_load_{kind}"
    setattr(model, name, {*(getattr(model, name) or ()), *patterns})
