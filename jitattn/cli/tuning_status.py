"""Whether stored tuning records and faults still hold, for `cache ls` and `doctor`."""

from jitattn.cache_tools.entry import FAULTS, TUNED, DamagedError
from jitattn.cache_tools.store import Store
from jitattn.cache_tools.tiers import Cache
from jitattn.core.errors import JitAttnError, counted
from jitattn.runtime import faults, registry, tuning_records
from jitattn.runtime.evidence import Binaries, holds
from jitattn.runtime.tuning_records import TuningRecord

NO_OPERATOR = "its operator is not installed (see --module)"


def staleness(record: TuningRecord) -> str:
    """Why calls of the sizes that a record measured no longer follow it; empty if they do."""
    try:
        operator = registry.find(record.op)
    except ValueError:
        return NO_OPERATOR
    try:
        keys = [operator.complete(key) for key in record.keys]
        if any(operator.shape_class(key) != record.shape_class for key in keys):
            return "the classes of shape have changed"
        if record.winner not in {None, *(config.name for key in keys for config in operator.candidates(key))}:
            return f"{record.winner} is no longer a candidate"
        if not all(holds(record, key, operator.options(key), Binaries()) for key in keys):
            return "a kernel or a config has changed since it was measured"
    except (ValueError, TypeError) as error:
        return f"its calls are no longer served: {error}"
    return ""


def _describe_fault(fault: faults.Row) -> dict[str, str]:
    card = fault.get("card", "some card")
    if fault.get("digest", "?") is None:
        text = f"faults were found on {card}"
    else:
        what = "cleared" if fault.get("status") == faults.CLEARED else faults.describe(fault)
        text = f"fault of {fault.get('digest', '?')[:12]} on {card}: {what}"
    return {"op": fault.get("op", "?"), "arch": fault.get("arch", "?"), "variant": text}


def describe_entry(store: Store, name: str) -> dict[str, str]:
    """A record's or a fault's part of a row of `cache ls`."""
    try:
        if (entry := store.read(name)) is None:
            raise OSError("it has just been removed")
        if name.startswith(FAULTS):
            return {**_describe_fault(faults.parse(entry)), "state": "current", "reason": ""}
        record = TuningRecord(entry)
    except (DamagedError, OSError, ValueError) as error:
        return {"state": "damaged", "reason": str(error)}
    reason = staleness(record)
    return {
        "op": record.op,
        "arch": record.arch,
        "variant": f"tuned on {record.card}, {record.shape_class}: {record.winner or 'the default'}",
        "state": "stale" if reason else "current",
        "reason": reason,
    }


def describe_card(cache: Cache, card: str) -> str:
    """How far a model of card is tuned. Raises if a record of it is of no use."""
    groups = {group for store in cache.stores for group in store.groups() if group.startswith(TUNED)}
    problems: list[str] = []
    records = [x for group in sorted(groups) for x in tuning_records.read(cache, group, card, problems)]
    reasons: dict[tuple[str, str, str], list[str]] = {}
    for record in records:
        if "@" not in record.arch:
            reasons.setdefault((record.op, record.arch, record.shape_class), []).append(staleness(record))
    stale = sum(all(each) and NO_OPERATOR not in each for each in reasons.values())
    if current := len(reasons) - stale:
        summary = f"{card} is tuned for {counted(current, 'class')} of shape"
    else:
        summary = f"{card} is not tuned, so the default configs serve: see `jitattn tune`"
    standing = faults.Faults(cache, records).standing.values()
    if barred := [fault for fault in standing if fault.get("card", card) == card]:
        kernels = counted(len(barred), "kernel")
        problems.insert(0, f"{kernels} failed on it and may not serve: {faults.describe(barred[0])}")
    if stale:
        problems.insert(0, f"{counted(stale, 'record')} went stale: run `jitattn tune` again")
    if problems:
        raise JitAttnError(f"{summary}; {problems[0]}")
    return summary
