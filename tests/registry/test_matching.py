import pytest
import torch

from paramreg.errors import CheckpointError
from paramreg.registry.matching import matched

SOURCE = torch.tensor([[1.0, 2.0], [3.0, 4.0]])


def test_matched_rows_and_columns_are_copied_and_the_others_stay():
    rows, columns = torch.tensor([1, -1, 0]), torch.tensor([-1, 1, 0])
    assert matched(torch.zeros(3, 2), SOURCE, rows).tolist() == [[3, 4], [0, 0], [1, 2]]
    both = matched(torch.zeros(3, 3), SOURCE, (rows, columns))
    assert both.tolist() == [[0, 4, 3], [0, 0, 0], [0, 2, 1]]


@pytest.mark.parametrize(("shape", "rows"), [((2, 3), [0, 1]), ((2, 2), [0, 2]), ((3, 2), [0, 1])])
def test_a_misfit_is_refused(shape, rows):
    with pytest.raises(CheckpointError, match=r"\(2, 2\) in the source"):
        matched(torch.zeros(shape), SOURCE, torch.tensor(rows))
