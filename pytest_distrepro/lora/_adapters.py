"""Translates a case's targets into a transformers model's names, and adds PEFT's adapters."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from pytest_distrepro.lora._geometry import BUILT_IN
from pytest_distrepro.lora._outline import ModelError
from pytest_distrepro.lora._skeleton import UnitPaths, is_within, one_line_errors, parts, skeleton
from pytest_distrepro.lora._targets import ALL_LINEAR, FAMILIES, TRANSFORMERS_NAMES, is_pattern

if TYPE_CHECKING:
    from pytest_distrepro.lora._case import LoraCase

_ADAPTABLE = (nn.Linear, Conv1D, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ATTENTION = re.compile(r"att(n|ention)", re.IGNORECASE)


def leaf(path: str) -> str:
    return path.rpartition(".")[2]


def matching(name: str, paths: Iterable[str]) -> list[str]:
    """Return the paths that PEFT would match with this target.

    A pattern must match the whole path. A name must be the path's last parts, so "q_proj" matches
    "attn.q_proj" and not "attn.kq_proj".
    """
    if is_pattern(name):
        return [path for path in paths if re.fullmatch(name, path)]
    return [path for path in paths if f".{path}".endswith(f".{name}")]


class Layers:
    """The modules of a transformers model that LoRA can adapt, by their paths.

    The tables are made before any adapter is added, and go on describing the model as it was then.
    """

    def __init__(self, model: Any, name: str) -> None:
        self.model = model
        self.name = name
        self.parts = parts(model)
        self.modules = dict(model.named_modules())
        self.linear = [
            path for path, module in self.modules.items() if isinstance(module, nn.Linear | Conv1D)
        ]
        # A mixture keeps the matrices of all its experts in one parameter, which is no module.
        self.experts: list[str] = []
        for path, parameter in model.named_parameters():
            if parameter.ndim == 3 and "expert" in path:
                self.experts.append(path)
        output = model.get_output_embeddings()
        self.head = [path for path in self.linear if self.modules[path] is output]

    def block_of(self, path: str) -> UnitPaths | None:
        for part in self.parts:
            if part.index is not None and is_within(path, part.paths[0]):
                return part
        return None

    @cached_property
    def _families(self) -> dict[str, list[str]]:
        """Return the paths in each family. All in a block that is not attention counts as "mlp"."""
        members: dict[str, list[str]] = {"attn": [], "mlp": [], "unembed": self.head}
        for path in (*self.linear, *self.experts):
            if block := self.block_of(path):
                is_attention = _ATTENTION.search(path.removeprefix(block.paths[0]))
                members["attn" if is_attention else "mlp"].append(path)
        return members

    def in_blocks(self) -> list[str]:
        """Return the names of the linear layers and experts in the blocks, attention's first."""
        return list(dict.fromkeys(map(leaf, self._families["attn"] + self._families["mlp"])))

    def spelled_out(self, target: str) -> list[str]:
        """Return this model's names for one of our targets. PEFT's spellings stay as they are."""
        if target == ALL_LINEAR:
            return self._shortest([path for path in self.linear if path not in self.head])
        if target in FAMILIES:
            llamas = [TRANSFORMERS_NAMES[matrix] for matrix in FAMILIES[target]]
            if self._takes(llamas):
                return llamas
            return self._shortest(self._families[target]) or [target]
        llamas_name = TRANSFORMERS_NAMES.get(target, target)
        if matching(target, self.modules) and not matching(llamas_name, self.modules):
            return [target]  # T5 has a "q", and a mixture's router is its "gate".
        return [llamas_name]

    def _takes(self, names: list[str]) -> bool:
        """Return whether PEFT accepts these names for this model."""
        if all(matching(name, self.linear) for name in names):
            return True
        if not any(matching(name, self.experts) for name in names):
            return False
        try:  # PEFT still takes the names that a mixture had before its experts were fused.
            config = peft.LoraConfig(target_modules=names)
            Layers(deepcopy(self.model), self.name).inject(config)
        except ModelError:
            return False
        return True

    def _shortest(self, paths: list[str]) -> list[str]:
        """Return short names that match these paths and no others.

        A path's last part is used where it can be. If attention and the MLP both have a "dense",
        and only one of them is wanted, the whole paths are used instead.
        """
        every = [*self.modules, *self.experts]
        wanted = set(paths)
        names = []
        for name in dict.fromkeys(map(leaf, paths)):
            if wanted.issuperset(matching(name, every)):
                names.append(name)
            else:
                names += matching(name, paths)
        return names

    def config(self, case: LoraCase, targets: Collection[str]) -> Any:
        """Return a `LoraConfig` that adapts every block, whatever `adapter_layers` says."""
        self.check_saved(case)
        options: dict[str, Any] = {
            "fan_in_fan_out": any(isinstance(each, Conv1D) for each in self.modules.values())
        }
        (first, *others) = targets
        if not others and (first == ALL_LINEAR or is_pattern(first)):
            return _lora_config(case, first, **options)
        names: list[str] = []
        for target in targets:
            names += self.spelled_out(target)
        names = list(dict.fromkeys(names))
        # PEFT itself turns the old names of experts, such as down_proj beside up_proj, into these.
        fused = list(filter(self._is_fused, names))
        if fused and not {"gate_proj", "up_proj"} & set(names):
            names = [name for name in names if name not in fused]
            options["target_parameters"] = fused
        return _lora_config(case, names, **options)

    def _is_fused(self, name: str) -> bool:
        """Return whether a name matches a parameter of fused experts, and no module."""
        return bool(matching(name, self.experts)) and not matching(name, self.modules)

    def check_saved(self, case: LoraCase) -> None:
        """Refuse a name in `modules_to_save` that matches nothing, which PEFT would pass over."""
        missing = []
        for name in case.modules_to_save:
            if not any(path.endswith(name) for path in self.modules):
                missing.append(name)
        if not missing:
            return
        offered = set()
        for path, module in self.modules.items():
            if path and list(module.parameters(recurse=False)):
                offered.add(leaf(path))
        raise ModelError(
            f"{self.name} has no {', '.join(missing)} to save:"
            f" its modules are {', '.join(sorted(offered))}"
        )

    def inject(self, config: Any) -> None:
        """Add the adapters, and refuse each target that the model lacks.

        PEFT itself complains only if no target at all is found, and does not say what the model
        has.
        """
        asked = config.target_modules
        names = [asked] if isinstance(asked, str) else list(asked)
        with one_line_errors(self.name):
            matched = {name: matching(name, self.modules) for name in names if name != ALL_LINEAR}
            try:
                with torch.random.fork_rng(devices=[]), torch.device("meta"):
                    peft.inject_adapter_in_model(config, self.model)
            except ValueError:
                self._refuse(name for name in matched if not self._can_adapt(matched[name], config))
                raise
        # PEFT has by now moved the names of experts, old or new, to `target_parameters`.
        left = config.target_modules
        self._refuse(name for name in matched if not matched[name] and name in left)
        self._refuse(
            name for name in config.target_parameters or () if not matching(name, self._parameters)
        )

    @cached_property
    def _parameters(self) -> list[str]:
        """Return the parameters' names as they were before any adapter was added."""
        names = []
        for path, module in self.modules.items():
            for name, _ in module.named_parameters(recurse=False):
                names.append(f"{path}.{name}")
        return names + self.experts

    def _can_adapt(self, paths: list[str], config: Any) -> bool:
        if not paths:
            return bool(config.target_parameters)
        return all(isinstance(self.modules[path], _ADAPTABLE) for path in paths)

    def _refuse(self, names: Iterable[str]) -> None:
        if missing := sorted(names):
            offered = sorted({leaf(path) for path in (*self.linear, *self.experts)})
            raise ModelError(
                f"{self.name} has no {', '.join(missing)} to adapt:"
                f" its linear layers are {', '.join(offered)}"
            )

    def adapt(self, case: LoraCase, targets: Collection[str]) -> None:
        """Add a case's adapters to the blocks that it names."""
        self.inject(self.config(case, targets))
        if case.adapter_layers is None:
            return
        # The others are removed afterwards, as `layers_to_transform` skips experts and the head.
        for path in self.modules:
            block = self.block_of(path)
            if block and block.index not in case.adapter_layers:
                _remove_adapter(self.model, path, self.modules[path])


def _remove_adapter(model: Any, path: str, original: nn.Module) -> None:
    parent = model
    *steps, name = path.split(".")
    for step in steps:
        parent = getattr(parent, step, None)
    if isinstance(getattr(parent, name, None), BaseTunerLayer):
        setattr(parent, name, original)


def _lora_config(case: LoraCase, targets: str | list[str], **options: Any) -> Any:
    return peft.LoraConfig(
        r=case.r,
        lora_alpha=case.r,
        target_modules=targets,
        use_dora=case.dora,
        modules_to_save=list(case.modules_to_save) or None,
        **options,
    )


def config_for(case: LoraCase) -> Any:
    """Return the `LoraConfig` for `LoraCase.to_peft`, which must also hold `adapter_layers`."""
    if case.model in BUILT_IN:
        config = _lora_config(case, [TRANSFORMERS_NAMES[matrix] for matrix in case._matrices])
        head = [TRANSFORMERS_NAMES["unembed"]]
    else:
        layers = Layers(skeleton(case.model, case.depth, case.vocab), case.model)
        config = layers.config(case, case.targets)
        head = list(map(leaf, layers.head))
        if case.adapter_layers is not None and isinstance(config.target_modules, str):
            names = layers.spelled_out(ALL_LINEAR)
            if config.target_modules != ALL_LINEAR:
                names = matching(config.target_modules, layers.linear)
            config = replace(config, target_modules=names)
    if case.adapter_layers is None:
        return config
    in_blocks = sorted(config.target_modules - set(head))
    if len(in_blocks) == len(config.target_modules):
        return replace(config, layers_to_transform=list(case.adapter_layers))
    # layers_to_transform would drop the head, which is in no layer.
    indices = "|".join(map(str, case.adapter_layers))
    patterns = []
    if in_blocks:
        patterns.append(rf".*\.({indices})\.(.*\.)?({'|'.join(in_blocks)})")
    return replace(config, target_modules="|".join([*patterns, *head]))
