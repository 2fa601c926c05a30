"""LoRA and other PEFT adapters of a Hugging Face classifier, merged into their base model."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from robust_cusp.errors import InputError, first_line

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model.safetensors*", "pytorch_model.bin*")
_PREFIX = "base_model.model."
_HEAD = re.compile(r"(timm_model\.)?\w*(classifier|head|fc)(\.(\d+|fc|linear))?\.weight")


@dataclass(frozen=True)
class Adapter:
    name: str
    source: str
    base: str
    weights: dict[str, Tensor]

    @property
    def processor_place(self) -> str:
        return self.name if self._has("preprocessor_config.json") or self._has("processor_config.json") else self.base

    def model_config(self) -> Any:
        """An adapter usually brings a new head but no config.json. Then the base's class names are not its own."""
        import transformers

        if self._has("config.json"):
            return transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        config = transformers.AutoConfig.from_pretrained(self.base, trust_remote_code=False)
        for key, weight in self.weights.items():
            if _HEAD.fullmatch(key.removeprefix(_PREFIX)) and weight.ndim > 1:
                config.id2label = {output: f"LABEL_{output}" for output in range(len(weight))}
        return config

    def merged_into(self, base: Any, unloaded: list[str]) -> Any:
        """`unloaded` are the base's weights that are still random."""
        import peft

        if lacking := [key for key in unloaded if _PREFIX + key not in self.weights]:
            raise InputError(
                f"Neither {self.source} nor its base {self.base} has weights for {lacking[0]}, so it is no trained "
                "classifier. Train the adapter with its head in modules_to_save."
            )
        try:
            adapted = peft.PeftModel(base, peft.PeftConfig.from_pretrained(self.name))
            report = adapted.load_adapter(self.name, "default", torch_device="cpu")
        except (ValueError, RuntimeError) as error:
            raise self._misfit(first_line(error)) from error
        if odd := [*report.missing_keys, *report.unexpected_keys]:
            raise self._misfit(f"only one of them has {odd[0]}")
        return adapted.merge_and_unload()

    def _misfit(self, cause: str) -> InputError:
        return InputError(
            f"The weights of {self.source} do not fit its base {self.base} ({cause}). Versions of transformers differ "
            "in their names for layers: call merge_and_unload() where it was trained, and give the saved result."
        )

    def _has(self, file: str) -> bool:
        from transformers.utils import has_file

        return has_file(self.name, file)


def adapter_in(name: str, source: str) -> Adapter | None:
    from transformers.utils import find_adapter_config_file

    if (file := find_adapter_config_file(name)) is None:
        return None
    settings = json.loads(Path(file).read_text(encoding="utf-8"))
    merge_it = "merge it into its base with merge_and_unload(), and give the saved result"
    if any(any(Path(name).glob(pattern)) for pattern in _WEIGHT_FILES):
        raise InputError(
            f"{source} holds both a whole model and an adapter, so it is unclear whether the adapter is already merged "
            "in. Move one of them to another folder."
        )
    if settings.get("megatron_config"):  # peft would import whichever module the file names
        raise InputError(f"{source} is an adapter that names code to import, which is never run. First {merge_it}.")
    try:
        import peft
    except ImportError as error:
        raise InputError(f"{source} is an adapter. Install peft with: pip install peft. Or {merge_it}.") from error
    if not (base := settings.get("base_model_name_or_path")):
        raise InputError(f"{source} is an adapter of an unnamed model. Set base_model_name_or_path in {file}.")
    if find_adapter_config_file(base):
        raise InputError(f"{source} is an adapter of another adapter, {base}. Give one model, with both merged in.")
    return Adapter(name, source, base, peft.load_peft_weights(name, device="cpu"))
