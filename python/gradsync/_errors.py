"""The exceptions, and checks of the arguments that ctypes would silently change."""

import operator
from typing import Any

from gradsync._native import library

INT_RANGE = -(2**31), 2**31 - 1


class Error(RuntimeError):
    """A refused call or a failed group. `status` is a name such as "MISMATCH" or "PEER"."""

    __module__ = "gradsync"

    def __init__(self, message: str, status: str = "ARGUMENT") -> None:
        super().__init__(message)
        self.status = status


class Refused(Error):
    """The call was refused. Nothing has changed, and the group still works."""

    __module__ = "gradsync"


class GroupFailed(Error):
    """The group has failed on every rank. Later calls repeat this, until it recovers."""

    __module__ = "gradsync"

    def __init__(self, message: str, status: str = "ABORTED") -> None:
        super().__init__(message, status)


def status_name(status: int) -> str:
    name: str = library.gradsync_status_name(status).decode()
    return name.removeprefix("GRADSYNC_").removeprefix("ERR_")


def last_error() -> str:
    return str(library.gradsync_last_error().decode(errors="replace"))


def check(status: int | None) -> None:
    if status:
        kind = GroupFailed if library.gradsync_is_failure(status) else Refused
        raise kind(last_error(), status_name(status))


def choose(option: str, choices: dict[str, int], name: str) -> int:
    """The enumerator that a user's word stands for."""
    value = choices.get(str(name).strip().lower().replace("-", "_"))
    if value is None:
        raise Refused(f"{option} is {name!r}; it must be one of {', '.join(choices)}")
    return value


def whole(name: str, value: Any, least: int = 0, most: int = 2**64 - 1) -> int:
    """ctypes would wrap a number around that does not fit. A float such as 1e6 is accepted."""
    if type(value) is int and least <= value <= most:
        return value
    try:
        is_whole = isinstance(value, float) and value.is_integer()
        converted = int(value) if is_whole else operator.index(value)
        if least <= converted <= most:
            return converted
    except TypeError:
        pass
    raise Refused(f"{name} is {value!r}; it must be from {least} to {most}, and whole")


def number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise Refused(f"{name} is {value!r}; it must be a number") from None


def flag(name: str, value: Any) -> bool:
    """ctypes would take any text as true."""
    if value not in (False, True):
        raise Refused(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def text(name: str, value: str | bytes) -> bytes:
    """C would stop reading at a null character."""
    if not isinstance(value, str | bytes):
        raise Refused(f"{name} is {value!r}; it must be a string")
    encoded = value.encode() if isinstance(value, str) else value
    if b"\0" in encoded:
        raise Refused(f"{name} is {value!r}; it cannot hold a null character")
    return encoded
