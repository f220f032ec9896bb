"""Parse the command line. Nothing here imports torch, so that ``--help`` is fast."""

import argparse
import importlib.metadata
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from paramreg.errors import ConfigError, suggest

_EXAMPLES = """examples:
  paramreg train quickstart
  paramreg configs shakespeare --out mine.yaml
  paramreg train mine.yaml data.train=input.txt train.steps=500 --out runs/mine
  paramreg report runs/quickstart runs/mine"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> dict[str, Any]:
    """Return the arguments by name. ``command`` is ``module:function`` in ``paramreg.cli``."""
    parser, commands = make_parsers()
    if not argv:
        parser.print_help(sys.stderr)
        parser.exit(2)
    name, *rest = argv
    if name.startswith("-"):
        parser.parse_args([name])  # exits, with the help, the version or an error
    if name not in commands:
        raise ConfigError(f"There is no command {name!r}. {suggest(name, commands)}")
    # A subcommand's own parser can take overrides on both sides of the options.
    arguments, unknown = commands[name].parse_known_intermixed_args(rest)
    if unknown:
        commands[name].error(_describe_unknown(unknown, "overrides" in arguments))
    for flag, following in itertools.pairwise(rest):
        is_stray = following in getattr(arguments, "overrides", ()) and "=" not in following
        if flag in ("--resume", "--overwrite") and is_stray:
            commands[name].error(f"{flag} takes no value. Write --out {following} {flag}")
    return vars(arguments)


def _describe_unknown(unknown: list[str], takes_overrides: bool) -> str:
    text = f"unrecognized arguments: {' '.join(unknown)}"
    if takes_overrides and unknown[0].startswith("--"):
        text += ". Settings take no dashes, as in train.steps=100"
    return text


def make_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the top-level parser, and the parser of each command."""
    parser = _Parser(
        prog="paramreg",
        description="Train PyTorch models from YAML, with a rule for each parameter.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"paramreg {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, function: str, summary: str) -> argparse.ArgumentParser:
        sentence = f"{summary[0].upper()}{summary[1:]}."
        sub = commands.add_parser(name, help=summary, description=sentence, allow_abbrev=False)
        sub.set_defaults(command=function)
        return sub

    train = command("train", "train:train", "train the model that a config describes")
    _add_config(train)
    _add_path(train, "--out", "RUN", "the run folder (default: a new one under runs/)")
    existing = train.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="resume from the newest checkpoint")
    existing.add_argument("--overwrite", action="store_true", help="delete the run in RUN first")
    train.add_argument(
        "--nproc", type=_count, default=1, metavar="N", help="train in N processes (default: 1)"
    )
    train.add_argument(
        "--allow-changed-data", action="store_true", help="resume though the data has changed"
    )

    sweep = command("sweep", "sweep:sweep", "search for the settings that score best")
    _add_config(sweep, "a value, or log(low,high), uniform(low,high), int(low,high), choice(a,b)")
    sweep.add_argument(
        "--trials",
        type=_count,
        default=20,
        metavar="N",
        help="trials in total (default: 20)",
    )
    _add_path(sweep, "--out", "FOLDER", "where the study and its trials go", required=True)
    sweep.add_argument("--resume", action="store_true", help="continue the sweep in FOLDER")

    explain = command("explain", "explain:explain", "show each parameter's rule, without training")
    _add_config(explain)
    explain.add_argument("--json", dest="as_json", action="store_true", help="print JSON")

    check = command("coord-check", "coord_check:coord_check", "compare layers across widths")
    _add_config(check, "settings to change, and one such as task.width=choice(64,256,1024)")
    check.add_argument("--steps", type=_count, default=3, metavar="N", help="steps (default: 3)")
    _add_path(
        check, "--out", "FILE", "the plot (default: coord-check.svg)", default="coord-check.svg"
    )

    evaluate = command("eval", "inference:evaluate", "print a run's metrics as one JSON object")
    _add_path(evaluate, "run", "RUN", "a run folder")
    _add_path(evaluate, "--data", "FILE", "the data to evaluate on (default: the run's test data)")

    predict = command("predict", "inference:predict", "write a prediction for each row of a file")
    _add_path(predict, "run", "RUN", "a run folder")
    _add_path(predict, "--data", "FILE", "the rows, which need no labels", required=True)
    _add_path(predict, "--out", "FILE", "where to write (default: standard output)")
    predict.add_argument(
        "--format",
        dest="file_format",
        choices=["csv", "jsonl"],
        help="default: by the name of --out, else csv if the records are flat",
    )

    predict.add_argument(
        "--keep",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help="columns or JSON keys of the file to copy into each record",
    )

    encode = command("encode", "inference:encode", "write an embedding for each row of a file")
    _add_path(encode, "run", "RUN", "a run folder")
    _add_path(encode, "--data", "FILE", "the rows, which need no labels", required=True)
    _add_path(encode, "--out", "FILE.npy", "where to write the matrix", required=True)

    export = command("export", "inference:export", "write a run's model for other libraries")
    _add_path(export, "run", "RUN", "a run folder")
    _add_path(export, "--out", "FOLDER", "a new or empty folder", required=True)
    export.add_argument("--merge", action="store_true", help="merge an adapter into the model")
    _add_path(export, "--data", "FILE", "samples to trace your own task with (default: the run's)")
    export.add_argument("--device", default="cpu", help="where to load the model (default: cpu)")
    for inference in (evaluate, predict, encode):
        inference.add_argument("--device", help="such as cpu or cuda:1 (default: train.device)")

    report = command("report", "report:report", "compare runs on one HTML page, or in a table")
    _add_path(report, "runs", "RUN", "run folders, finished or not, or a sweep's folder", nargs="+")
    _add_path(
        report, "--out", "FILE", "a page, .csv or .json (default: report.html in the first RUN)"
    )
    report.add_argument(
        "--against",
        choices=["steps", "time", "samples"],
        default="steps",
        help="the x axis of the charts (default: steps)",
    )

    configs = command("configs", "shipped:configs", "list the shipped configs, or copy one")
    configs.add_argument("name", nargs="?", metavar="NAME", help="the config to print or copy")
    _add_path(configs, "--out", "FILE", "copy it to this new file, or into this folder")
    return parser, dict(commands.choices)


def _add_config(parser: argparse.ArgumentParser, overrides: str = "settings to change") -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a YAML file, a shipped config's name, or a run folder"
    )
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key.path=value", help=overrides
    )


def _add_path(
    parser: argparse.ArgumentParser, name: str, metavar: str, summary: str, **options: Any
) -> None:
    parser.add_argument(name, type=_path, metavar=metavar, help=summary, **options)


def _path(text: str) -> Path:
    if not text:  # usually a shell variable that is not set
        raise argparse.ArgumentTypeError("expected a path, got nothing")
    return Path(os.path.expanduser(text))


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) >= 1):
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, got {text!r}")
    return int(text)


def _version() -> str:
    try:
        return importlib.metadata.version("paramreg")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
