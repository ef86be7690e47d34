"""What a rank does only on NCCL. None of it syncs a device or adds a collective."""

from __future__ import annotations

import os

from .._model.spec import WorldSpec
from .._readers.dumps.unfinished import first_unfinished
from .._record import torch_private
from .._record.recorder import Recorder

_VARIABLES = {
    # The supervisor ends a hung world, once it has the evidence. torch would abort the ranks first.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_FR_BUFFER_SIZE": "2000",
}


def prepare(spec: WorldSpec) -> None:
    """Before any group is made. Only the test's own `env` overrides these."""
    os.environ.update({name: spec.env.get(name, value) for name, value in _VARIABLES.items()})


def inspect(recorder: Recorder) -> tuple[tuple[int, ...], dict[str, str]]:
    """The oldest unfinished records, and the flight recorder's dump as a file to keep."""
    records = list(recorder.records)
    if not (dump := torch_private.nccl_flight_recorder()):
        return (), {}
    unfinished = first_unfinished(dump.encode(), records, recorder.groups.names())
    return unfinished, {"flight_recorder.json": dump}
