"""Holds the package to gradsync.h: all of it is bound, and each declaration compiles as equal."""

import ctypes
import inspect
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradsync
from gradsync import _native

INCLUDE = Path(__file__).parents[2] / "include"
# `passes<C, Ctypes>` holds if ctypes may stand in for the header's type.
PRELUDE = """
#include <gradsync/gradsync.h>
#include <type_traits>
using namespace std;
template <class C, class P> constexpr bool passes() {
    if constexpr (is_enum_v<C>)
        return is_same_v<underlying_type_t<C>, P>;
    else if constexpr (is_pointer_v<C> && is_pointer_v<P>)
        return is_same_v<P, void *> ||
               passes<remove_cv_t<remove_pointer_t<C>>, remove_pointer_t<P>>();
    else
        return is_same_v<C, P>;
}
template <class R, class... A, class S, class... B>
constexpr bool matches(R (*)(A...), S (*)(B...)) {
    return passes<R, S>() && (passes<A, B>() && ...);
}
"""
SIMPLE = {
    "?": "bool",
    "c": "char",
    "i": "int",
    "I": "unsigned",
    "L": "unsigned long",
    "f": "float",
    "d": "double",
    "z": "char *",
    "P": "void *",
}


def spell(kind: Any) -> str:
    if kind is None:
        return "void"
    if issubclass(kind, ctypes.Structure):
        return "gradsync" + re.sub("([A-Z])", r"_\1", kind.__name__).lower()
    if issubclass(kind, ctypes.Array):
        return f"{spell(kind._type_)}[{kind._length_}]"
    if hasattr(kind, "_argtypes_"):
        return f"{spell(kind._restype_)} (*)({', '.join(map(spell, kind._argtypes_))})"
    return SIMPLE[kind._type_] if isinstance(kind._type_, str) else f"{spell(kind._type_)} *"


def assertions() -> Iterator[str]:
    structs: list[Any] = [_native.Id, _native.Verdict, *_native.Sized.__subclasses__()]
    for struct in structs:
        name = spell(struct)
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, kind, *_ in struct._fields_:
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
            yield f"passes<decltype({name}::{field}), {spell(kind)}>()"
    for name, (result, *arguments) in _native.SIGNATURES.items():
        pointer = f"{spell(result)} (*)({', '.join(map(spell, arguments))})"
        yield f"matches(gradsync_{name}, ({pointer})nullptr)"
    yield f"GRADSYNC_MAX_RANKS == {_native.MAX_RANKS}"
    for prefix, values in (
        ("", _native.DTYPES | _native.OPS),
        ("MEMORY_", _native.MEMORIES),
        ("WIRE_", _native.WIRES),
    ):
        for name, value in values.items():
            yield f"GRADSYNC_{prefix}{name.upper()} == {value}"


def compile_errors(claims: list[str]) -> str:
    source = PRELUDE + "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", "-w", f"-I{INCLUDE}"]
    done = subprocess.run([*compiler, "-xc++", "-"], input=source, text=True, capture_output=True)
    assert (done.returncode == 0) == (not done.stderr)
    return done.stderr


def test_declarations_match_the_header() -> None:
    assert compile_errors(list(assertions())) == ""


def test_a_wrong_declaration_is_noticed() -> None:
    assert "static assertion" in compile_errors(
        ["matches(gradsync_set_timeout, (unsigned (*)(void *, int))nullptr)"]
    )


HEADER = re.sub(r"/\*.*?\*/", "", (INCLUDE / "gradsync/gradsync.h").read_text(), flags=re.DOTALL)
FUNCTIONS = re.findall(r"\bgradsync_(\w+)\(", HEADER)
# These have no member of their own name: an exception carries the first three.
OTHERWISE = {
    "status_name": gradsync.Error("").status,
    "last_error": gradsync.Error,
    "is_failure": gradsync.GroupFailed,
    "version": gradsync.__version__,
    "reducer_create": gradsync.Reducer,
    "reducer_await": gradsync.Reducer.await_,
}


def test_every_function_is_declared_and_called() -> None:
    assert len(FUNCTIONS) > 70 and sorted(FUNCTIONS) == sorted(_native.SIGNATURES)
    source = "".join(path.read_text() for path in Path(gradsync.__file__).parent.glob("*.py"))
    assert set(re.findall(r"library\.gradsync_(\w+)", source)) == set(FUNCTIONS)


def test_every_function_has_a_public_name() -> None:
    owners = {"reducer": gradsync.Reducer, "group": gradsync.Group, "state": gradsync.State}
    for function in set(FUNCTIONS) - set(OTHERWISE):
        prefix, _, name = function.partition("_")
        if prefix in owners:
            assert hasattr(owners[prefix], name), function
        else:
            assert hasattr(gradsync.Group, function) or function in gradsync.__all__, function


def test_every_field_is_declared() -> None:
    """A new field may fit into a struct's padding, where the sizes would not show it."""
    declared = {spell(struct): struct for struct in _native.Sized.__subclasses__()}
    for name, body in re.findall(r"struct (\w+) \{(\s*size_t struct_size;.*?)\}", HEADER, re.S):
        fields = re.findall(r"(\w+)(?:\)\(.*?\))?[;,]", body)
        assert fields == [field[0] for field in declared.pop(name)._fields_]
    assert not declared


def test_every_option_of_a_reducer_is_a_keyword() -> None:
    options = [field[0] for field in _native.ReducerConfig._fields_[1:]]
    assert list(inspect.signature(gradsync.Reducer).parameters) == ["group", *options]
