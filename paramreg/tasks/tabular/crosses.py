"""Where the weights of each cross lie in the wide table."""

from collections.abc import Sequence
from typing import NamedTuple


class Cross(NamedTuple):
    """A group of columns whose combinations of values are hashed to rows of the wide table.

    Attributes:
        columns: In the order in which they are hashed.
        salt: Makes its hash differ from those of other crosses.
        block: Which run of ``cross_rows`` rows it is hashed into. All crosses share block 0,
            except those that were added to a trained model.
    """

    columns: tuple[str, ...]
    salt: int
    block: int


def place_crosses(groups: Sequence[Sequence[str]], trained: Sequence[Cross] = ()) -> list[Cross]:
    """Keep the hash of each ``trained`` cross, and give the other crosses a block of their own.

    In a block that has been trained, a new cross would start with the weights of the old ones.
    """
    unused, found = list(trained), dict[int, Cross]()
    for index, group in enumerate(groups):
        same = [cross for cross in unused if sorted(cross.columns) == sorted(group)]
        if same:
            found[index] = min(same, key=lambda cross: cross.columns != tuple(group))
            unused.remove(found[index])
    blocks = sorted({cross.block for cross in found.values()})
    return [
        found[index]._replace(block=blocks.index(found[index].block))
        if index in found
        else Cross(tuple(group), index, len(blocks))
        for index, group in enumerate(groups)
    ]


def count_blocks(crosses: Sequence[Cross]) -> int:
    return max((cross.block + 1 for cross in crosses), default=0)


def matching_block(block: int, crosses: Sequence[Cross], source: Sequence[Cross]) -> int | None:
    """Return the source's block that has all the crosses of this one, with the same hashes."""
    in_source = {(cross.columns, cross.salt): cross.block for cross in source}
    found = {in_source.get((c.columns, c.salt)) for c in crosses if c.block == block}
    return found.pop() if len(found) == 1 else None
