"""Ed25519 signatures of manifests. A manifest holds the payload's hash, so its signature covers both."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jitattn.cache_tools.entry import MANIFEST, Entry

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

# Signed along with the manifest, so that a signature made for another purpose is never valid here.
CONTEXT = b"jitattn manifest v1\n"


def _load_keys(path: str, *, private: bool) -> list[Any]:
    """The Ed25519 keys in a PEM file, or a ValueError."""
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise ValueError("signatures need the `sign` extra: pip install cryptography") from None
    try:
        with open(path, "rb") as stream:
            blocks = re.findall(rb"-----BEGIN [A-Z ]+-----[^-]+-----END [A-Z ]+-----", stream.read(1 << 20))
    except OSError as error:
        raise ValueError(f"cannot read the key file {path}: {error.strerror}") from None
    keys: list[Any] = []
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if private:
            keys = [serialization.load_pem_private_key(block, password=None) for block in blocks]
        else:
            keys = [serialization.load_pem_public_key(block) for block in blocks]
    kind = ed25519.Ed25519PrivateKey if private else ed25519.Ed25519PublicKey
    if not keys or not all(isinstance(key, kind) for key in keys):
        what = "an unencrypted Ed25519 private key" if private else "Ed25519 public keys"
        raise ValueError(f"{path} must hold {what} in PEM form")
    return keys


class Signer:
    """Signs with the private key in a PEM file."""

    def __init__(self, path: str) -> None:
        self._key: Ed25519PrivateKey = _load_keys(path, private=True)[0]

    def sign(self, entry: Entry) -> Entry:
        """The entry with this key's signature beside those that it has."""
        return entry.with_signatures({self._key.sign(CONTEXT + entry.files[MANIFEST]).hex().encode()})


class TrustedKeys:
    """The public keys in some PEM files."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._keys: list[Ed25519PublicKey] = [
            key for path in paths for key in _load_keys(path, private=False)
        ]

    def accepts(self, entry: Entry) -> bool:
        """Whether one of the keys has signed the entry."""
        from cryptography.exceptions import InvalidSignature

        for signature in entry.signatures:
            for key in self._keys:
                with suppress(InvalidSignature, ValueError):
                    key.verify(bytes.fromhex(signature.decode()), CONTEXT + entry.files[MANIFEST])
                    return True
        return False
