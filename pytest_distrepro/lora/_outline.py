"""What is known of a model from its shapes alone, as plain data that needs no torch."""

from typing import NamedTuple

EMBEDDING, HEAD = "tok_embeddings", "norm, output"
ROOT = ""


class ModelError(ValueError):
    """A case cannot be built. That is no finding about it, and the message is one line."""


class Survey(NamedTuple):
    """What a search may draw from."""

    families: tuple[str, ...]  # Those that PEFT can adapt in this model.
    names: tuple[str, ...]  # Likewise, of the modules in its blocks.
    depths: tuple[int | None, ...]  # Small ones that have every kind of block. None is its own.


class Weight(NamedTuple):
    """A parameter's first dimension and the product of its others, at r = 1."""

    rows: int
    columns: int
    rows_per_r: int = 0
    columns_per_r: int = 0

    def padded(self, r: int, ranks: int) -> int:
        """FSDP2 pads the first dimension to a multiple of the number of ranks."""
        rows = self.rows + (r - 1) * self.rows_per_r
        return -(-rows // ranks) * ranks * (self.columns + (r - 1) * self.columns_per_r)


class Unit(NamedTuple):
    """One of FSDP2's units, standing for all that are like it."""

    names: tuple[str, ...]  # For the reader.
    traced: str  # What FSDP2 calls the first of them.
    depth: int | None  # The least that has the first of them. None is the model's own.

    @property
    def has_gaps(self) -> bool:
        """Whether blocks of another kind lie between these."""
        first, last = (name.rpartition(".")[2] for name in (self.names[0], self.names[-1]))
        return first != last and int(last) - int(first) >= len(self.names)


Weights = dict[Unit, dict[str, Weight]]  # Then by the parameter's name.
