"""Finds the parameters that a program computes with or trains, and names them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..._torch_private.training import own_parameters
from ..replicas.registry import outermost_modules
from .shards import Key, Shard, is_whole_tensor, shard_of, shards_in

# The names under which wrappers keep the model. One rank may run without the wrapper.
_WRAPPED = frozenset({"module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})


@dataclass(eq=False)
class Entry:
    number: int
    shard: Shard
    names: list[str] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)  # Those that have it.


class Inventory:
    def __init__(self) -> None:
        self._entries: dict[Key, Entry] = {}
        self._by_holder: dict[int, list[Entry]] = defaultdict(list)
        self._slots: dict[tuple[int, str], Entry] = {}  # By a module's id and an attribute of it.
        self._called: dict[int, nn.Module] = {}  # Held, so that their ids stay their own.

    def add_module(self, root: nn.Module) -> list[Entry]:
        """Take in the parameters under a module that is being called, and return them."""
        self._called[id(root)] = root
        found = {}
        for module, name, shard in shards_in(root):
            known = self._slots.get((id(module), name))
            # While a unit of FSDP2 is gathered, its modules hold other tensors than the shards.
            if not known or not isinstance(known.shard.holder, DTensor):
                known = self._slots[id(module), name] = self._entry(shard)
                if not any(each is module for each in known.modules):
                    known.modules.append(module)
            found[known.number] = known
        return list(found.values())

    def held_in(self, tensors: Iterable[torch.Tensor]) -> list[Entry]:
        """Return the parameters in an optimizer's tensors. A flat tensor may have many."""
        found = []
        for tensor in tensors:
            if in_modules := [each for each in self._by_holder[id(tensor)] if each.modules]:
                found += in_modules
            elif is_whole_tensor(tensor):
                found.append(self._entry(shard_of(tensor)))
        return list(dict.fromkeys(found))

    def in_modules(self) -> list[Entry]:
        return list(dict.fromkeys(self._slots.values()))

    def outside_modules(self) -> list[Entry]:
        return [entry for entry in self._entries.values() if not entry.modules]

    def _entry(self, shard: Shard) -> Entry:
        if shard.key not in self._entries:
            entry = self._entries[shard.key] = Entry(len(self._entries), shard)
            self._by_holder[id(shard.holder)].append(entry)
        return self._entries[shard.key]

    def name_all(self) -> None:
        """Name each new parameter after its path in the outermost module that has it.

        That module may never be called itself, so the heap is searched for it.
        """
        taken = {name for entry in self._entries.values() for name in entry.names}
        models = map(self._paths_in, [*outermost_modules(), *self._called.values()])
        for place, paths in enumerate(sorted(filter(None, models), key=_precedence), 1):
            new = {entry: names for entry, names in paths.items() if not entry.names}
            clashes = any(name in taken for names in new.values() for name in names)
            suffix = f" of model {place}" if clashes else ""
            for entry, names in new.items():
                entry.names = [name + suffix for name in dict.fromkeys(names)]
                taken.update(entry.names)
        unnamed = [entry for entry in self._entries.values() if not entry.names]
        first = sum(name.startswith("parameter ") for name in taken)
        for place, entry in enumerate(unnamed, first):
            entry.names = [f"parameter {place}"]

    def _paths_in(self, root: nn.Module) -> dict[Entry, list[str]]:
        attributes = defaultdict(list)
        for (module_id, name), entry in self._slots.items():
            attributes[module_id].append((name, entry))
        paths = defaultdict(list)
        for path, module in nn.Module.named_modules(root, remove_duplicate=False):
            prefix = [step for step in path.split(".") if step and step not in _WRAPPED]
            own = attributes[id(module)]
            for name, parameter in own_parameters(module):  # Some are known only to an optimizer.
                entries = self._by_holder.get(id(parameter), ())
                own += [(name, entry) for entry in entries if not entry.modules]
            for name, entry in own:
                paths[entry].append(".".join([*prefix, name]))
        return paths


def _precedence(paths: dict[Entry, list[str]]) -> tuple[int, int, int]:
    """Order the models alike in every run, which the heap does not, and outer before inner."""
    longest = max(len(names[0]) for names in paths.values())
    return min(entry.number for entry in paths), -len(paths), -longest
