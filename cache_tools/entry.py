"""An entry: a payload, the manifest that vouches for it, and signatures of that manifest.

The hash of the inputs names an entry; the hash of the payload proves it whole. A manifest holds no time,
host name or path, so equal builds give equal bytes. An entry that may be replaced has a revision among its
labels, and the higher one stands.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

FORMAT = 1
MANIFEST, PAYLOAD, SIGNATURES = "manifest.json", "kernel.so", "signatures"
# A kernel is about 100 KB. The limits keep a wrong file from filling memory. The manifest is last
# because it is written last wherever there is no atomic rename.
LIMITS = {PAYLOAD: 64 << 20, SIGNATURES: 64 << 10, MANIFEST: 1 << 20}
REVISION = "revision"
# How the groups of tuning records and of faults begin. There are no such builders.
TUNED, FAULTS = "jitattn.tuned.", "jitattn.faults"

Inputs = dict[str, Any]


class DamagedError(Exception):
    """Stored bytes are not the entry that their name promises."""


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _hash_json(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode())


def name_of(inputs: Inputs) -> str:
    """`group/digest`. The group is the builder's name, so that a miss finds its neighbours in one folder."""
    group = inputs["builder"].replace(":", ".").encode("ascii", "replace").decode().replace("?", "_")
    return f"{group[-120:].lstrip('.')}/{_hash_json(inputs)}"


def is_name(text: str) -> bool:
    """Whether `text` has the form of an entry's name, and so is safe as a relative path."""
    return re.fullmatch(r"\w[\w.]{0,119}/[0-9a-f]{64}", text, re.ASCII) is not None


def is_evidence(name: str) -> bool:
    """Whether an entry holds what was measured on a GPU, which no compiler can build again."""
    return name.startswith((TUNED, f"{FAULTS}/"))


def digest_of(name: str) -> str:
    return name.rpartition("/")[2]


def parse_manifest(name: str, data: bytes) -> dict[str, Any]:
    """The manifest, if it is intact and belongs under `name`."""
    try:
        manifest = json.loads(data)
        intact = manifest.pop("checksum") == _hash_json(manifest)
        owner, version = name_of(manifest["inputs"]), manifest["format"]
        complete = isinstance(manifest["labels"], dict) and isinstance(manifest["sha256"], str)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedError(f"{MANIFEST} is not a manifest") from None
    if not intact or not complete:
        raise DamagedError(f"{MANIFEST} does not match its checksum")
    if version != FORMAT:
        raise DamagedError(f"{MANIFEST} is not of format {FORMAT}")
    if owner != name:
        raise DamagedError(f"{MANIFEST} belongs to entry {digest_of(owner)[:12]}")
    return manifest


class Entry:
    """Bytes that have been checked against their name. There is no other way to make one."""

    def __init__(self, name: str, files: dict[str, bytes]) -> None:
        for file, limit in LIMITS.items():
            if file not in files and file != SIGNATURES:
                raise DamagedError(f"{file} is missing")
            if len(files.get(file, b"")) > limit:
                raise DamagedError(f"{file} is over the limit of {limit} bytes")
        self.manifest = parse_manifest(name, files[MANIFEST])
        if sha256(files[PAYLOAD]) != self.manifest["sha256"]:
            raise DamagedError(f"{PAYLOAD} does not match its checksum")
        self.name = name
        self.files = {file: files[file] for file in LIMITS if file in files}

    @classmethod
    def seal(cls, inputs: Inputs, labels: dict[str, str], payload: bytes) -> Entry:
        """A new entry. Labels describe it to people and are no part of its name."""
        manifest = {"format": FORMAT, "inputs": inputs, "labels": labels, "sha256": sha256(payload)}
        manifest["checksum"] = _hash_json(manifest)
        text = json.dumps(manifest, sort_keys=True, indent=1) + "\n"
        return cls(name_of(inputs), {PAYLOAD: payload, MANIFEST: text.encode()})

    @property
    def payload(self) -> bytes:
        return self.files[PAYLOAD]

    @property
    def revision(self) -> int:
        label = str(self.manifest["labels"].get(REVISION))
        return int(label) if re.fullmatch(r"[0-9]{1,30}", label) else 0

    @property
    def signatures(self) -> set[bytes]:
        return set(self.files.get(SIGNATURES, b"").split())

    def with_signatures(self, more: set[bytes]) -> Entry:
        lines = b"".join(line + b"\n" for line in sorted(self.signatures | more))
        return Entry(self.name, {**self.files, SIGNATURES: lines})

    def unsigns(self, stored: Entry | None) -> bool:
        """Whether it would replace a signed copy, and leave hosts that need a signature with none."""
        return bool(stored and stored.signatures and not self.signatures and self.revision > stored.revision)

    def over(self, stored: Entry | None) -> Entry | None:
        """What to write where `stored` lies so that no signature is lost, or None if it serves as it is."""
        if stored is None:
            return self
        if self.revision != stored.revision:
            return self if self.revision > stored.revision else None
        if self.files[MANIFEST] != stored.files[MANIFEST]:
            # Our signatures are void beside another manifest, even if a copy of them lies there.
            return self if self.signatures else None
        return None if self.signatures <= stored.signatures else self.with_signatures(stored.signatures)
