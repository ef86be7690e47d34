"""Words for records that contradict each other."""

from __future__ import annotations

from ..._analysis.rules.collective_mismatch import Aspect, CollectiveMismatch
from ..._analysis.rules.crossed_devices import CrossedDevices
from ..._analysis.rules.crossed_lines import CrossedLines
from ..._analysis.rules.group_clash import GroupClash
from ..._analysis.rules.p2p_mismatch import TransferMismatch
from ..._analysis.rules.wrong_device import WrongDevice
from ..._model import backends
from ..._model.findings import Conflict, Topic
from ..._model.frames import own_frames
from ..._model.records import Collective
from ..._model.run import Run
from ..._model.text import place_text, ranks_text, shortened
from ..phrases import ranks_do, sentence
from .ddp import unused_advice, unused_notes
from .words import SAME_CALLS, SAME_FORM, SAME_GROUPS, Words, blaming, same_steps, words

_MOST_NOTES = 3
# What the ranks disagree on, and what to do about it.
_ASPECTS = {
    Aspect.OP: ("which collective comes next", SAME_CALLS),
    Aspect.UNIT: (
        "which {fsdp} unit comes next",
        "Run the same units on every rank, in the same order: choose adapters and branches alike,"
        " or run every unit, even with an empty input.",
    ),
    Aspect.GRADIENTS: (
        "which parameters have gradients",
        "Train the same parameters on every rank, and switch adapters on all at once. For a branch"
        " that a rank rightly skips, add `0 * output` to the loss.",
    ),
    Aspect.ORDER: (
        "the order of the model's parameters and buffers",
        "Register them in the same order on every rank: sort any set first.",
    ),
    Aspect.SIZE: ("the {op}'s size", "Pad the tensors to one size, or exchange their sizes first."),
    Aspect.DTYPE: ("the {op}'s dtype", "Cast the tensors to one dtype first."),
    Aspect.PARTS: (
        "the parts of a coalesced {op}",
        "Pass the same tensors in the same order on every rank: they are joined end to end.",
    ),
    Aspect.LAYOUT: (
        "the layout of the {op}'s tensor",
        "Make it dense and `.contiguous()` on every rank, or sparse on every rank.",
    ),
    Aspect.SHAPE: (
        "the shape of the {op}'s tensor",
        "Elements are paired by position, so transpose the tensor on every rank or on none.",
    ),
    Aspect.FORM: ("whether the {op} takes a list or one tensor", SAME_FORM),
    Aspect.DEVICE: (
        "the {op}'s device type",
        "Put the tensor on the same kind of device on every rank.",
    ),
    Aspect.REDUCE_OP: ("the {op}'s reduce op", "Pass the same `op` on every rank."),
    Aspect.ROOT: (
        "the {op}'s root",
        "Pass the same `src` or `dst` on every rank. It is a global rank, also in a subgroup.",
    ),
    Aspect.SPLITS: (
        "the {op}'s splits",
        "Each rank must expect what its peer sends: exchange the split sizes first.",
    ),
}


@words.register
def _group_clash(clash: GroupClash, run: Run) -> Words:
    headline = f"{ranks_text(site.rank for site in clash.sites)} create different groups"
    if clash.culprits:
        headline = f"{ranks_do(clash.culprits, 'creates')} another group than the rest"
    advice = blaming(clash, SAME_GROUPS)
    return Words(f"{headline} under the same name", advice, _aftermath(clash, run))


@words.register
def _transfer_mismatch(mismatch: TransferMismatch, run: Run) -> Words:
    send, receive = mismatch.sites
    field = "device type" if mismatch.field == "device" else mismatch.field
    headline = f"rank {send.rank}'s send and rank {receive.rank}'s receive differ in their {field}"
    advice = f"Give both sides the same {field}. Sends pair with receives in order, per tag."
    if field == "batching":
        advice = (
            "Put both sides in a batch_isend_irecv, or neither. Without device_id, NCCL gives"
            " unbatched transfers a communicator of their own."
        )
    elif field == "group":
        advice = "Give both sides the same group. If both are meant, use them in the same order."
    elif isinstance(send.act, Collective) and not backends.carrying(send.act).matches_tags:
        advice = f"Give both sides the same {field}. NCCL pairs sends with receives in order."
        if field == "tag":
            advice = "NCCL ignores tags, and paired these two. Receive in the order of the sends."
    notes = []
    if field == "shape":
        notes = [_shape_text([site.rank], site.act) for site in mismatch.sites]
    return Words(headline, advice, [*notes, *_aftermath(mismatch, run)])


def _shape_text(ranks: list[int], record: object) -> str:
    assert isinstance(record, Collective)
    return sentence(f"{ranks_do(ranks, 'has', 'have')} the shape {list(record.shape)}")


@words.register
def _crossed_lines(crossed: CrossedLines, run: Run) -> Words:
    ranks = {site.rank for site in crossed.sites}
    headline = f"{ranks_text(ranks)} run the same collectives in different orders"
    notes = ["The sizes agree, so the backend combined the tensors of different lines."]
    return Words(headline, blaming(crossed, SAME_CALLS), notes)


@words.register
def _crossed_devices(crossed: CrossedDevices, run: Run) -> Words:
    topic, advice = _ASPECTS[Aspect.DEVICE]
    ranks = ranks_text(site.rank for site in crossed.sections[0].sites)
    return Words(f"{ranks} disagree on {topic.format(op=crossed.op)}", blaming(crossed, advice))


@words.register
def _wrong_device(wrong: WrongDevice, run: Run) -> Words:
    headline = f"rank {wrong.rank} uses cuda:{wrong.use.index}"
    if wrong.owner is not None:
        headline += f", the GPU of rank {wrong.owner}"
    if wrong.own is None:
        return Words(
            f"{headline}, and NCCL needs a GPU for each rank",
            "Give each rank its own GPU: check CUDA_VISIBLE_DEVICES and the ranks on each node.",
        )
    notes = []
    if wrong.alike:
        notes.append(sentence(f"{ranks_do(wrong.alike, 'does', 'do')} the same"))
    if wrong.use.call and wrong.use.call.thread:
        notes.append("Each new thread starts on cuda:0, whatever the main thread has set.")
    return Words(
        f"{headline}; its own is cuda:{wrong.own}",
        "Call torch.cuda.set_device(local_rank) before anything uses a GPU: `.cuda()` and object"
        " collectives take the current device. Pass map_location to torch.load, or tensors return"
        " to the GPU that saved them.",
        notes,
    )


@words.register
def _collective_mismatch(mismatch: CollectiveMismatch, run: Run) -> Words:
    records = mismatch.records
    culprits = mismatch.culprits
    acts = mismatch.difference.acts
    op = records[min(acts)].op
    if mismatch.difference.aspect is Aspect.GAPS:
        return Words(
            f"{ranks_do(acts, 'passes', 'pass')} {op} a view with gaps, which the backend takes"
            " for flat memory",
            "It reads and writes the wrong elements. Use a `.contiguous()` copy, and copy it back.",
        )

    topic, _ = _ASPECTS[mismatch.difference.aspect]
    notes = _particulars(mismatch)[:_MOST_NOTES]
    if in_backward := _alone_in_backward(mismatch):
        topic, _ = _ASPECTS[Aspect.OP]
        notes.append(sentence(f"only {ranks_do(in_backward, 'is', 'are')} in a backward pass"))
    if unwinding := mismatch.unwinding:
        handled = records[unwinding[0]].handling
        notes.append(sentence(f"{ranks_do(unwinding, 'was', 'were')} handling {handled}"))
    notes += _aftermath(mismatch, run)

    who = f"{ranks_text(acts)} disagree"
    if 0 < len(culprits) < len(acts):
        who = f"{ranks_do(culprits, 'disagrees')} with {ranks_text(acts.keys() - {*culprits})}"
    fsdp = "FSDP1" if any(record.fsdp1 for record in records.values()) else "FSDP2"
    headline = f"{who} on {topic.format(op=op, fsdp=fsdp)}"
    return Words(headline, blaming(mismatch, _advice_for(mismatch, run)), notes)


def _alone_in_backward(mismatch: CollectiveMismatch) -> list[int]:
    """Return the ranks whose call is part of a backward pass, unless everyone's is."""
    ranks = [rank for rank, record in mismatch.records.items() if record.phase == "backward"]
    if len(ranks) == len(mismatch.records):
        return []
    return ranks


def _advice_for(mismatch: CollectiveMismatch, run: Run) -> str:
    """Return the advice for the deepest cause that shows.

    Calls may differ in size only because the ranks are out of step, and padding would not help.
    """
    records = mismatch.records.values()
    logs = [run.ranks[rank] for rank in mismatch.records]
    if mismatch.unwinding:
        return "Mend that first, and keep collectives out of `except` and `finally` blocks."
    if len({record.thread is None for record in records}) > 1:
        return "Two threads share this group, so their order is a race. Give each its own group."
    if any(log.unused_parameters for log in logs):
        return unused_advice(logs)
    if _alone_in_backward(mismatch):
        return " ".join([same_steps(records), *_or_an_extra_call(mismatch)])
    has_parted = any(section.topic is Topic.PARTING for section in mismatch.sections)
    if has_parted or len({record.issuer for record in records}) > 1:
        return SAME_CALLS

    _, advice = _ASPECTS[mismatch.difference.aspect]
    if advice != SAME_CALLS and len({record.stack for record in records}) > 1:
        advice += f" If these lines are not meant to pair up: {SAME_CALLS.lower()}"
    return advice


def _or_an_extra_call(mismatch: CollectiveMismatch) -> list[str]:
    """Return the other reading of a backward pass that meets a call of the user's own.

    Either some ranks ran an extra backward pass, or the others made an extra call, as under
    `if rank == 0`. Without a majority, nothing says which.
    """
    if mismatch.culprits:
        return []
    callers: dict[str, list[int]] = {}
    for rank, record in mismatch.records.items():
        if record.phase != "backward" and record.issuer == "user" and record.stack:
            place = place_text(own_frames(record.stack)[-1])
            callers.setdefault(place, []).append(rank)
    return [
        f"Or, if only {ranks_do(ranks, 'makes')} the call at {place}, make it on every rank, or on"
        " none."
        for place, ranks in list(callers.items())[:_MOST_NOTES]
    ]


def _particulars(mismatch: CollectiveMismatch) -> list[str]:
    """Return what the table's rows do not show of a difference."""
    difference = mismatch.difference
    packed = {rank: mismatch.records[rank].params for rank in difference.acts}
    packings = sorted(set(packed.values()))
    if difference.aspect is Aspect.ORDER:
        moved = []
        for names in zip(*packings, strict=True):  # What the ranks have at one position.
            if len(set(names)) > 1:
                moved.append(names[0])
        moved.sort()
        return [f"These are copied by position, and their order differs: {shortened(moved)}."]
    if difference.aspect is Aspect.SHAPE:
        holders: dict[object, list[int]] = {}
        for rank, shape in sorted(difference.acts.items()):
            holders.setdefault(shape, []).append(rank)
        return [_shape_text(ranks, mismatch.records[ranks[0]]) for ranks in holders.values()]
    if difference.aspect is Aspect.GRADIENTS:
        everything = set[str]().union(*packings)
        notes = []
        for packing in packings:
            who = ranks_do((rank for rank in packed if packed[rank] == packing), "has", "have")
            if lacking := sorted(everything.difference(packing)):
                notes.append(sentence(f"{who} no gradient for {shortened(lacking)}"))
        return notes
    return [
        f"Rank {sender} sends {sent} elements to rank {receiver}, which expects {expected}."
        for sender, receiver, sent, expected in difference.wrong_flows[:_MOST_NOTES]
    ]


def _aftermath(conflict: Conflict, run: Run) -> list[str]:
    """Return notes on missing gradients, and on ranks that the backend aborted."""
    notes = unused_notes(run.ranks)
    if conflict.explains:
        notes.append(f"The backend then aborted {ranks_text(conflict.explains)}.")
    return notes
