"""``paramreg report``: compare runs on one self-contained HTML page, or in a table."""

from pathlib import Path

from paramreg.cli import outputs
from paramreg.cli.report.history import read_runs
from paramreg.cli.report.table import TABLE_FORMATS, write_table
from paramreg.cli.terminal import say
from paramreg.errors import import_extra

_AXES = {"steps": "step", "time": "seconds", "samples": "samples"}


def report(runs: list[Path], out: Path | None, against: str = "steps") -> None:
    out = out or runs[0] / "report.html"
    if (file_format := out.suffix.lower()) in TABLE_FORMATS:
        histories = read_runs(runs)
        with outputs.writing(out) as path:
            write_table(histories, path, file_format)
    else:
        import_extra("matplotlib", "report")
        from paramreg.cli.report.page import make_page

        page = make_page(read_runs(runs), _AXES[against])
        with outputs.writing(out) as path:
            path.write_text(page, encoding="utf-8")
    say(f"Wrote {out}")
