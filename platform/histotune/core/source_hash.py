"""Identifies a user's loss or model function by a hash of its source and of all the user's code that it uses."""

import builtins
import dis
import functools
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

from histotune.core import user_modules
from histotune.core.errors import InputError

NAME_PATTERN = re.compile(r".+@[0-9a-f]{8}")


def _find_global_reads(code: CodeType) -> Iterator[str]:
    """Yield the global names that `code` reads, in the order of Python 3.12's bytecode, which released ids hash.

    A name that is read in an annotation has the prefix `:`. It may be undefined at run time.
    """
    instructions = list(dis.get_instructions(code))
    reads = [step for step in instructions if step.opname == "LOAD_GLOBAL"]
    loop_ends = {step.argval: step for step in instructions if step.opname == "JUMP_BACKWARD"}
    loop_heads = {loop_ends[step.offset].offset: step for step in instructions if step.offset in loop_ends}
    for step in instructions:
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
        elif _is_annotation_code(step.argval):  # 3.12 evaluates an inner function's annotations where it is defined.
            yield from (f":{name}" for name in _find_global_reads(step.argval))
        elif sys.version_info >= (3, 14) and (head := loop_heads.get(step.offset)) and head.opname != "FOR_ITER":
            # 3.12 repeats the condition of a `while` loop after its body.
            yield from (read.argval for read in reads if read.line_number == head.line_number)
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and not _is_annotation_code(inner):
            yield from _find_global_reads(inner)


def _is_annotation_code(value: object) -> bool:
    return isinstance(value, CodeType) and value.co_name == "__annotate__"


def _resolve_annotations(function: FunctionType) -> None:
    """Replace annotations that name a `TYPE_CHECKING` import by strings: `inspect` and cloudpickle evaluate them."""
    try:
        inspect.get_annotations(function)
    except NameError:
        import annotationlib  # Before 3.14, the `def` statement itself raises.

        function.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)


def _is_hashed_member(owner: type, name: str, member: object) -> bool:
    """Select methods and public attributes, except what Python 3.14 or `dataclass` generates."""
    if not isinstance(member, FunctionType):
        return not name.startswith("_")
    if is_dataclass(owner) and inspect.unwrap(member).__code__.co_filename == "<string>":
        return False
    generated = name == "__replace__" and member.__module__ != owner.__module__
    return not generated and name not in ("__annotate__", "__annotate_func__")


def _find_attribute_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _find_attribute_names(inner)


def _find_user_files(value: object) -> Iterator[tuple[str, str]]:
    """Yield the name and file of each user module that defines `value`, its type or a base class."""
    if isinstance(value, ModuleType | FunctionType):
        namespace = value.__globals__ if isinstance(value, FunctionType) else vars(value)
        if (path := namespace.get("__file__")) and user_modules.is_user_path(path):
            yield namespace["__name__"], path
    else:
        for cls in (value if isinstance(value, type) else type(value)).__mro__:
            if cls.__module__ != "builtins" and (path := user_modules.find_user_file(cls.__module__)):
                yield cls.__module__, path
    if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
        yield from _find_user_files(wrapped)


def _find_function_imports(function: FunctionType, used_values: list[object]) -> Iterator[tuple[str, str]]:
    """Yield the user modules that `function` imports in its body, or reaches as attributes of a package."""
    source = textwrap.indent(inspect.getsource(function), " ")
    yield from user_modules.find_imported_files(f"if True:\n{source}", function.__globals__.get("__package__"))
    names = set(_find_attribute_names(function.__code__))
    modules = [value for value in used_values if isinstance(value, ModuleType)]
    for module in modules:  # The list grows during the loop.
        yield from _find_user_files(module)
        members = (vars(module).get(name) for name in names)
        modules += [member for member in members if isinstance(member, ModuleType) and member not in modules]


@dataclass
class _Traversal:
    """The state of one walk over the values that a function depends on."""

    module: str
    """The module that defines the function."""
    kind: str
    seen: dict[int, object] = field(default_factory=dict)
    user_files: dict[str, str] = field(default_factory=dict)
    """The file of each user module that was reached, by module name."""

    def is_first_visit(self, value: object) -> bool:
        is_new = id(value) not in self.seen
        self.seen[id(value)] = value
        return is_new


def _iterate_hash_inputs(value: object, walk: _Traversal) -> Iterator[str]:
    """Yield the text to hash for `value`, including the definitions that it uses in the function's module."""
    module = walk.module
    if not isinstance(value, str | int | float):
        walk.user_files.update(_find_user_files(value))
    if isinstance(value, FunctionType) and value.__module__ == module:
        if walk.is_first_visit(value):
            yield inspect.getsource(value)
            _resolve_annotations(value)
            namespace = vars(builtins) | value.__globals__
            reads = list(_find_global_reads(value.__code__))
            if undefined := [name for name in reads if name not in namespace and not name.startswith(":")]:
                raise InputError(
                    f"Define {undefined[0]} above the {walk.kind} that uses it: trial ids include its value."
                )
            global_values = [namespace[name.lstrip(":")] for name in reads if name.lstrip(":") in namespace]
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            walk.user_files.update(_find_function_imports(value, [*global_values, *cells]))
            for dependency in (*global_values, *cells, value.__defaults__, value.__kwdefaults__):
                yield from _iterate_hash_inputs(dependency, walk)
    elif isinstance(value, type) and value.__module__ == module:
        for name, member in vars(value).items():
            if isinstance(method := getattr(member, "fget", getattr(member, "__func__", member)), FunctionType):
                _resolve_annotations(method)
                if walk.kind == "model":  # The released ids of losses omit static methods, properties and bases.
                    member = method
            if _is_hashed_member(value, name, member):
                yield from _iterate_hash_inputs(member, walk)
        if walk.kind == "model":
            yield from _iterate_hash_inputs(value.__bases__, walk)
        if is_dataclass(value):
            defaults = [(f.name, f.default, f.default_factory) for f in fields(value)]
            yield from _iterate_hash_inputs(defaults, walk)
    elif is_dataclass(value) and type(value).__module__ == module:
        yield from _iterate_hash_inputs([type(value), *(getattr(value, f.name) for f in fields(value))], walk)
    elif type(value).__module__ == module:
        yield from _iterate_hash_inputs(type(value), walk)
        yield from _iterate_hash_inputs(getattr(value, "__dict__", None), walk)
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _iterate_hash_inputs(item, walk)
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, ModuleType | type):
        yield value.__name__
    elif hasattr(value, "state_dict"):  # The repr of a torch loss module omits its settings.
        yield from _iterate_hash_inputs((type(value), vars(value)), walk)
    else:
        yield re.sub(r" at 0x\w+", "", repr(value.tolist() if hasattr(value, "tolist") else value))
        if isinstance(value, functools.partial | MethodType):  # The repr omits the modules that define their parts.
            parts = (value.func, value.args, value.keywords) if isinstance(value, functools.partial) else value.__self__
            walk.user_files.update(_find_user_files(getattr(value, "__func__", None)))
            nested = _Traversal(module, walk.kind, walk.seen.copy())
            inputs = list(_iterate_hash_inputs(parts, nested))
            walk.user_files |= nested.user_files
            yield from inputs if any(name != module for name in nested.user_files) else ()
        elif user_modules.find_user_file(type(value).__module__) and walk.is_first_visit(value):
            yield from _iterate_hash_inputs(getattr(value, "__dict__", None), walk)


def list_parameters(function: object, decorator_name: str) -> list[inspect.Parameter]:
    """Return the parameters of `function`, or raise `InputError` if it is not defined with `def`."""
    # For a lambda, `inspect.getsource` returns the entire line that contains it.
    if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
        raise InputError(f"{decorator_name} requires a function defined with `def`, not {function!r}. Wrap it in one.")
    _resolve_annotations(function)
    return list(inspect.signature(function).parameters.values())


def compute_hashed_name(function: Callable[..., Any], kind: Literal["loss", "model"]) -> str:
    """Return `name@hash`. The hash covers `function`, the definitions that it uses, and the user's modules."""
    try:
        walk = _Traversal(function.__module__, kind)
        inputs = list(_iterate_hash_inputs(function, walk))
        walk.user_files.pop(walk.module, None)
        own_file = inspect.unwrap(function).__code__.co_filename
        source = "\n".join([*inputs, *user_modules.hash_user_modules(walk.user_files, own_file)])
    except OSError as error:
        raise InputError(f"Cannot read the source of {function.__name__}. Define it in a file or notebook.") from error
    return f"{function.__name__}@{hashlib.sha256(source.encode()).hexdigest()[:8]}"
