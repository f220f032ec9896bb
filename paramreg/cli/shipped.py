"""The configs that come with paramreg, and ``paramreg configs``."""

import itertools
import os
import textwrap
from pathlib import Path

from paramreg.cli.terminal import say
from paramreg.errors import ConfigError, suggest
from paramreg.files import shipped_configs


def find_config(config: str) -> Path:
    """Return the file or run folder that a CONFIG argument refers to."""
    path, shipped = Path(os.path.expanduser(config)), shipped_configs()
    name = config.removesuffix(".yaml")
    if name in shipped and not path.is_file():
        return shipped[name]
    if not path.exists() and not path.suffix and path.name == config:
        hint = suggest(config, [*shipped, *(file.name for file in Path().glob("*.y*ml"))])
        raise ConfigError(f"{config!r} is neither a file nor a shipped config. {hint}")
    return path


def configs(name: str | None, out: Path | None) -> None:
    shipped = shipped_configs()
    if name is None:
        if out is not None:
            raise ConfigError(f"Name the config to copy. {suggest('', shipped)}")
        _list(shipped)
        return
    source = shipped.get(name.removesuffix(".yaml"))
    if source is None:
        raise ConfigError(f"There is no shipped config {name!r}. {suggest(name, shipped)}")
    if out is None:
        say(source.read_text(encoding="utf-8").rstrip("\n"))
        return
    target = out / source.name if out.is_dir() else out
    if target.exists():
        raise ConfigError(f"{target} exists already. Give --out another name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(source.read_bytes())
    say(f"Wrote {target}")


def _list(shipped: dict[str, Path]) -> None:
    indent = max(map(len, shipped), default=0) + 2
    for name, path in shipped.items():
        lines = path.read_text(encoding="utf-8").splitlines()
        comment = " ".join(line[2:] for line in itertools.takewhile(_is_comment, lines))
        summary = comment.partition(". ")[0].rstrip(".")
        say(name.ljust(indent) + f"\n{' ' * indent}".join(textwrap.wrap(summary, 100 - indent)))


def _is_comment(line: str) -> bool:
    return line.startswith("# ")
