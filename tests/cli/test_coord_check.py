"""``paramreg coord-check``, on the shipped config."""

import pytest

from tests.cli.commands import paramreg, refusal

SMALL = ["data.train=x.txt", "task.layers=1", "task.context=8", "train.backend=torch"]
WIDTHS = "task.width=choice(32,256)"


@pytest.mark.filterwarnings("ignore:.* deprecated - use")  # matplotlib 3.8 calls pyparsing so
def test_the_shipped_config_passes_and_fails_without_mup(project):
    status, out, err = paramreg("coord-check", "shakespeare_mup", WIDTHS, *SMALL)
    assert (status, err) == (0, "")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}
    assert rows["layer"] == ["32", "256", "max/min"]
    narrow, wide, ratio = map(float, rows["blocks.0.mlp.down"])
    assert ratio == pytest.approx(max(narrow, wide) / min(narrow, wide), rel=0.02)
    assert "Every layer's change stays within a factor of 2." in out
    assert ">blocks.0.mlp.down<" in (project / "coord-check.svg").read_text()

    _, out, _ = paramreg("coord-check", "shakespeare", *SMALL, WIDTHS, "--out", "plain.png")
    assert "varies by more than a factor of 2" in out
    assert "tokens (linear)" in out  # the tied head
    assert (project / "plain.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "two or more values"),
        (["task.width=int(8,64)"], "two or more values"),
        ([WIDTHS, "task.width=8"], "given again"),
        ([WIDTHS, "--out", "plot.txt"], ".svg"),
        (["task.width=choice(32,33)"], "multiple of heads"),
        ([WIDTHS, "policies.3.base.widht=8"], "Did you mean 'width'"),
        ([WIDTHS, "policies.4={init: {type: normal, std: -1}}"], "std must be"),
    ],
)
def test_bad_arguments_are_refused(project, arguments, message):
    assert message in refusal("coord-check", "shakespeare_mup", *SMALL, *arguments)
