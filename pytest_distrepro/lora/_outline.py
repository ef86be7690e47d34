"""What is known of a model from its shapes alone, as plain data that needs no torch."""

from typing import NamedTuple

EMBEDDING, HEAD = "tok_embeddings", "norm, output"
ROOT = ""


class ModelError(ValueError):
    """A case cannot be built. That is no finding about it, and the message is one line."""


class Survey(NamedTuple):
    """What a model allows, and so what a search may draw from."""

    families: tuple[str, ...]  # The families that PEFT can adapt in this model.
    names: tuple[str, ...]  # The modules in its blocks that PEFT can adapt.
    depths: tuple[int | None, ...]  # Small depths that have every kind of block. None is its own.


class Weight(NamedTuple):
    """A parameter's first dimension and the product of its others, at r = 1.

    An adapter's matrices grow with r, and the last two fields say by how much.
    """

    rows: int
    columns: int
    rows_per_r: int = 0
    columns_per_r: int = 0

    def padded(self, r: int, ranks: int) -> int:
        """Count the elements, once FSDP2 has padded the rows to a multiple of the ranks."""
        rows = self.rows + (r - 1) * self.rows_per_r
        columns = self.columns + (r - 1) * self.columns_per_r
        rows_per_rank = -(-rows // ranks)
        return rows_per_rank * ranks * columns


class Unit(NamedTuple):
    """One of FSDP2's units, standing for all that are like it."""

    names: tuple[str, ...]  # The names that a report shows.
    traced: str  # What FSDP2 calls the first of them.
    depth: int | None  # The least depth that has the first of them. None is the model's own.

    @property
    def has_gaps(self) -> bool:
        """Return whether blocks of another kind lie between these."""
        first, last = (name.rpartition(".")[2] for name in (self.names[0], self.names[-1]))
        return first != last and int(last) - int(first) >= len(self.names)


Weights = dict[Unit, dict[str, Weight]]  # Each unit's weights, by the parameter's name.
