"""Write, flatten and compare resolved configs, which are plain dicts and lists."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from paramreg.experiment.nodes import Node, Place, join


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, text: str) -> yaml.ScalarNode:
        # PyYAML follows YAML 1.1, and would leave the text 1e-3 unquoted.
        is_text = Node(text, Place("", Path())).scalar() == text and text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_text else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(config: Mapping[str, Any]) -> str:
    return yaml.dump(
        config,
        Dumper=_Dumper,
        sort_keys=False,
        default_flow_style=None,
        allow_unicode=True,
        width=100,
    )


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    """Map key paths to settings. A list of scalars is one setting. Unset ones are left out."""
    if isinstance(value, dict):
        parts: Any = value.items()
    elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        parts = enumerate(value)
    else:
        return {} if value is None or value == [] else {key: value}
    return {k: v for part, item in parts for k, v in flatten(item, join(key, part)).items()}


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each scalar with its key path, including the items of lists."""
    if isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, join(key, part))
    else:
        yield key, value


def differences(*configs: Any) -> dict[str, list[Any]]:
    """Map each setting that differs between the configs to its values, with None for unset."""
    flat = [flatten(config) for config in configs]
    rows = {key: [settings.get(key) for settings in flat] for each in flat for key in each}
    return {key: row for key, row in rows.items() if row.count(row[0]) < len(row)}


def show(value: object) -> str:
    """Format a setting's value for a message."""
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
