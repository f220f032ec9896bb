"""Reading the folder in which peft saves a LoRA adapter."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from paramreg.errors import CheckpointError, list_names
from paramreg.registry.info import ParamInfo
from paramreg.weights.sources import WeightSource, map_key

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPER = "base_model.model."
# In the model, a parameter's name includes the adapter's name. In the file, it does not.
_ADAPTER_NAME = re.compile(r"(\.lora_(?:A|B|embedding_A|embedding_B))\.\w+")
_OTHER_FORMS = re.compile(r"(\.lora_magnitude_vector)\.\w+\.weight|\.modules_to_save\.\w+")


def _file_of(origin: object) -> Path | None:
    if not isinstance(origin, str | os.PathLike):
        return None
    path = Path(origin).expanduser()
    files = [path] if path.name in _FILES else [path / name for name in _FILES]
    return next(filter(Path.is_file, files), None)


def is_adapter(origin: object) -> bool:
    """Whether ``origin`` is a peft adapter's folder, or the weight file in it."""
    return _file_of(origin) is not None


def read_adapter(
    records: list[ParamInfo], origin: object, prefixes: Mapping[str, str] | None
) -> tuple[list[ParamInfo], dict[str, Tensor]]:
    """Return the records that belong to an adapter, and the file's values under their names."""
    source = WeightSource(str(_file_of(origin)))
    stored = {key.removeprefix(_WRAPPER): key for key in source.entries}
    keys = {}
    for info in records:
        name = map_key(info.name, prefixes or {}).removeprefix(_WRAPPER)
        key = _OTHER_FORMS.sub(r"\1", _ADAPTER_NAME.sub(r"\1", name))
        if key != name or key in stored:
            keys[info] = key
    if not any(key in stored for key in keys.values()):
        raise CheckpointError(
            f"{source.label} is an adapter, and the model has none of its parameters, such as "
            f"{list_names(stored, most=1)}. Add the adapter first, with task.lora or "
            "peft.get_peft_model."
        )
    if unused := sorted(stored.keys() - keys.values()):
        warnings.warn(
            f"{list_names(unused, most=3)} of {source.label} were not loaded.", stacklevel=3
        )
    values = {info.name: source.read(stored[key]) for info, key in keys.items() if key in stored}
    return list(keys), values
