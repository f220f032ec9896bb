"""Write the comparison of runs as CSV or JSON, for spreadsheets and scripts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paramreg.cli import outputs
from paramreg.cli.report.history import Run
from paramreg.experiment.plain import differences
from paramreg.training.outputs.log import json_safe

TABLE_FORMATS = (".csv", ".json")
JSON_FORMAT = 1


def write_table(runs: Sequence[Run], path: Path, file_format: str) -> None:
    """Write a record for each run: its totals, its metrics and the settings that differ."""
    known = [run for run in runs if run.config]
    changed = differences(*(run.config for run in known))
    settings = {
        run.name: {key: row[i] for key, row in changed.items()} for i, run in enumerate(known)
    }
    parts = [(_totals(run), run.metrics(), settings.get(run.name, {})) for run in runs]
    with path.open("w", encoding="utf-8", newline="") as file:
        if file_format == ".json":
            records = [{**own, "metrics": m, "settings": s} for own, m, s in parts]
            file.write(json.dumps(json_safe({"format": JSON_FORMAT, "runs": records}), indent=1))
            file.write("\n")
            return
        flat = [
            own | {f"metrics.{k}" if k in own else k: v for k, v in metrics.items()} | differing
            for own, metrics, differing in parts
        ]
        blank = dict.fromkeys(name for record in flat for name in record)
        outputs.write_records((blank | record for record in flat), file, "csv")


def _totals(run: Run) -> dict[str, Any]:
    metric, value, step = run.best() or (None, None, None)
    samples = run.total("samples")
    return {
        "run": run.name,
        "finished": run.result is not None,
        "steps": run.steps,
        "samples": samples and int(samples),
        "seconds": run.total("seconds"),
        "ranks": run.ranks,
        "best_metric": metric,
        "best_value": value,
        "best_step": step,
    }
