"""CURVE keys for the link, as `spectre keygen` writes them.

Each folder is flat, so that it can be a Kubernetes Secret, and holds only its own role's secret:

    DIR/drafter/drafter.secret    the drafter's key
    DIR/drafter/NAME.public       one per allowed target
    DIR/NAME/target.secret        that target's key
    DIR/NAME/drafter.public
    DIR/*/admin.yaml              an --admin-api-key of that folder's own, for SGLang's --config
"""

import json
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

FORMAT_VERSION = 1
DRAFTER = "drafter"
TARGET = "target"
ADMIN_FILE = "admin.yaml"
_KEY_BYTES = 32
_MAX_FILE_BYTES = 4096
_TARGET_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


class KeyFileError(Exception):
    """Keys cannot be read or written. The message is one line, with cause and fix."""


@dataclass(frozen=True)
class DrafterKeys:
    """Raw 32-byte keys: the drafter's secret, and the public keys of the targets that it admits."""

    secret_key: bytes = field(repr=False)
    target_keys: frozenset[bytes] = field(repr=False)


@dataclass(frozen=True)
class TargetKeys:
    """Raw 32-byte keys: a target's secret, and the drafter's public key."""

    secret_key: bytes = field(repr=False)
    drafter_key: bytes = field(repr=False)

    @property
    def public_key(self) -> bytes:
        return _public_key_of(self.secret_key)


def load_drafter_keys(directory: Path | str) -> DrafterKeys:
    """Read the drafter's folder, or the folder above it that `generate` was given."""
    folder = _role_folder(Path(directory), DRAFTER)
    secret_key = _read_key(folder / f"{DRAFTER}.secret")
    target_keys = frozenset(_read_key(path) for path in folder.glob("[!.]*.public"))
    if not target_keys:
        raise KeyFileError(
            f"{folder} allows no target (no NAME.public file); add one with `spectre keygen --target`"
        )
    return DrafterKeys(secret_key, target_keys)


def load_target_keys(directory: Path | str) -> TargetKeys:
    """Read a target's folder, or the folder above it if that target has the default name."""
    folder = _role_folder(Path(directory), TARGET)
    return TargetKeys(_read_key(folder / f"{TARGET}.secret"), _read_key(folder / f"{DRAFTER}.public"))


def generate(directory: Path, target_names: Sequence[str] = (TARGET,)) -> list[Path]:
    """Write a key for each target, and one for the drafter unless it has one. Return the new files."""
    _check_names(target_names)
    files: dict[Path, bytes] = {}
    drafter_file = directory / DRAFTER / f"{DRAFTER}.secret"
    if os.path.lexists(drafter_file):
        drafter_secret = _read_key(drafter_file)
    else:
        drafter_secret = files[drafter_file] = _new_secret_key()
    for name in target_names:
        secret_key = files[directory / name / f"{TARGET}.secret"] = _new_secret_key()
        files[directory / name / f"{DRAFTER}.public"] = _public_key_of(drafter_secret)
        files[directory / DRAFTER / f"{name}.public"] = _public_key_of(secret_key)
    texts = {path: _record(path, key) for path, key in files.items()}
    for name in (DRAFTER, *target_names):
        if not os.path.lexists(path := directory / name / ADMIN_FILE):
            # The prefix keeps YAML from reading a number.
            texts[path] = f"admin-api-key: spectre-{secrets.token_hex(_KEY_BYTES)}"

    for path in texts:
        if os.path.lexists(path):
            raise KeyFileError(
                f"{path} exists and keys are never overwritten; choose another folder or --target name"
            )
    written: list[Path] = []
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, text in texts.items():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            written.append(path)
            with open(descriptor, "w") as file:
                file.write(text + "\n")
    except OSError as error:
        # Half a set would block the next attempt.
        for path in written:
            path.unlink()
        raise KeyFileError(
            f"cannot write keys in {directory}: {error.strerror}; choose another folder"
        ) from None
    return written


def _record(path: Path, key: bytes) -> str:
    return json.dumps({"version": FORMAT_VERSION, "kind": path.suffix[1:], "key": z85.encode(key).decode()})


def _check_names(names: Sequence[str]) -> None:
    if not names or len(set(names)) != len(names):
        raise KeyFileError("target names are missing or repeated; give --target one or more different names")
    for name in names:
        if name == DRAFTER or not _TARGET_NAME.fullmatch(name):
            raise KeyFileError(
                f"{name!r} cannot name a target; use 1 to 63 letters, digits, '.', '_' or '-', not 'drafter'"
            )


def _role_folder(directory: Path, role: str) -> Path:
    for folder in (directory, directory / role):
        try:
            (folder / f"{role}.secret").lstat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise KeyFileError(f"cannot read {folder}: {error.strerror}; give this user access") from None
        return folder
    raise KeyFileError(
        f"{directory} has no {role}.secret; point --spectre-keys at the {role}'s folder from `spectre keygen`"
    )


def _read_key(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise KeyFileError(
            f"cannot read {path}: {error.strerror}; copy the whole folder and give this user access"
        ) from None
    # Parser errors can quote the file, so none is passed on.
    try:
        record = json.loads(content)
        version = record["version"]
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise KeyFileError(f"{path} has format version {version}; upgrade sglang-spectre to read it")
        key = z85.decode(record["key"])
        if version == FORMAT_VERSION and record["kind"] == path.suffix[1:] and len(key) == _KEY_BYTES:
            return key
    except KeyFileError:
        raise
    except Exception:
        pass
    raise KeyFileError(f"{path} is not a {path.suffix[1:]} key file; copy it again or rerun `spectre keygen`")


def _new_secret_key() -> bytes:
    return z85.decode(zmq.curve_keypair()[1])


def _public_key_of(secret_key: bytes) -> bytes:
    return z85.decode(zmq.curve_public(z85.encode(secret_key)))
