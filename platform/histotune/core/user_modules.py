"""Finds and hashes the user's own modules that a custom loss or model depends on, without installed libraries."""

import ast
import contextlib
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path


def is_user_path(path: str) -> bool:
    """Return whether `path` exists outside the standard library, the installed packages and histotune."""
    resolved = Path(path).resolve()
    library_roots = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint((*Path(path).parts, *resolved.parts))
    return resolved.exists() and not is_installed and not any(map(resolved.is_relative_to, library_roots))


def find_user_file(module_name: str) -> str | None:
    """Return the file of a module of the user's, or None for a library or a module that does not exist."""
    if path := getattr(sys.modules.get(module_name), "__file__", None):
        return path if is_user_path(path) else None
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        # `find_spec` imports a submodule's parents, so it is called only within the user's own packages.
        root = importlib.util.find_spec(module_name.partition(".")[0])
        if root and root.origin not in ("built-in", "frozen"):
            locations = [root.origin] if root.origin else root.submodule_search_locations or ()
            if any(map(is_user_path, locations)) and (spec := importlib.util.find_spec(module_name)):
                return spec.origin
    return None


def find_imported_files(source: str | bytes, package: str | None) -> Iterator[tuple[str, str]]:
    """Yield the name and file of each user module that `source` imports, also inside a function."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # An extension module, or the partial statement around a lambda.
        return
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # A relative import outside a package fails when it runs.
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    for name in names:
        if path := find_user_file(name):
            yield name, path


def hash_user_modules(files: Mapping[str, str], excluded_file: str) -> list[str]:
    """Return a hash of each module in `files` and of each user module that those import, directly or indirectly.

    Args:
        files: The file of each module, by module name.
        excluded_file: The file that defines the function. Only the definitions that it uses are hashed there.
    """
    pending, digests = list(files.items()), {}
    while pending:
        name, file = pending.pop()
        path = Path(file)
        if name not in digests and path.is_file() and path.resolve() != Path(excluded_file).resolve():
            content = path.read_bytes().replace(b"\r\n", b"\n")
            digests[name] = hashlib.sha256(content).hexdigest()
            pending += find_imported_files(content, name if path.stem == "__init__" else name.rpartition(".")[0])
    return [f"{name}:{digest}" for name, digest in sorted(digests.items())]
