"""Makes the modules that `paths` lists: as `selfright.PATH`, and on request as `vllm.PATH`."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any, NoReturn

from selfright.api.refused import refuse
from selfright.compat import VLLM_VERSION, paths


def own_spec(name: str) -> ModuleSpec | None:
    """For a module of `selfright` that has no file."""
    return _spec(name) if name.partition(".")[2] in all_paths() else None


def vllm_spec(name: str) -> ModuleSpec | None:
    package, _, path = name.partition(".")
    return _spec(name) if package == "vllm" and (not path or path in all_paths()) else None


@cache
def all_paths() -> frozenset[str]:
    """With every package on the way to one."""
    refused = (path for by_path in paths.REFUSED.values() for path in by_path)
    listed = [
        path.split(".") for path in (*paths.FILES, *paths.COMMANDS, *paths.HONOURED, *refused)
    ]
    return frozenset(".".join(parts[: end + 1]) for parts in listed for end in range(len(parts)))


@cache
def honoured(path: str) -> dict[str, tuple[str, str]]:
    """Each name's module, and its name there."""
    return {
        entry.partition("=")[0]: (f"selfright.{home}", entry.rpartition("=")[2])
        for home, entries in paths.HONOURED.get(path, {}).items()
        for entry in entries.split()
    }


@cache
def refused(path: str) -> dict[str, Refused]:
    return {
        name: Refused(name, (), {"__doc__": advice, "__module__": f"selfright.{path}"})
        for advice, by_path in paths.REFUSED.items()
        for name in by_path.get(path, "").split()
    }


class Refused(type):
    """A name that imports, annotates and can be subclassed. Any use of it raises."""

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        listed = next(base for base in reversed(cls.__mro__) if isinstance(base, Refused))
        refuse(listed.__name__, str(listed.__doc__))

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):  # dataclasses, typing and notebooks probe for these
            raise AttributeError(name)
        cls()


def _spec(name: str) -> ModuleSpec:
    path = name.partition(".")[2]
    is_package = not path or any(other.startswith(f"{path}.") for other in all_paths())
    # A package's search path is empty, so no file of an installed vLLM is found through it.
    spec = ModuleSpec(name, _PathLoader(), origin=paths.__file__, is_package=is_package)
    spec.has_location = True  # an ImportError then points at the table
    return spec


class _PathLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        package, _, path = module.__name__.partition(".")
        has_file = not path or path in paths.FILES
        ours = import_module(f"selfright.{path}".rstrip(".")) if has_file else None
        listed = {*honoured(path), *refused(path)}
        if ours is not None:
            listed |= {name for name in getattr(ours, "__all__", dir(ours)) if name[0] != "_"}

        def attribute(name: str) -> Any:
            if name in honoured(path):  # at each use: a variable of `envs` may have changed
                home, our_name = honoured(path)[name]
                return getattr(import_module(home), our_name)
            if name in refused(path):
                return refused(path)[name]
            if name in listed:
                return getattr(ours, name)
            if (child := f"{path}.{name}".lstrip(".")) in all_paths():
                return import_module(f"{package}.{child}")
            raise AttributeError(f"module {module.__name__!r} has no {name!r} in Selfright")

        vars(module).update(
            __getattr__=attribute,
            __all__=sorted(listed),
            __dir__=lambda: sorted({*vars(module), *listed}),
        )
        if not path:
            version = tuple(map(int, VLLM_VERSION.split(".")))
            vars(module).update(__version__=VLLM_VERSION, __version_tuple__=version)

    def get_code(self, name: str) -> CodeType | None:
        """For `python -m`."""
        if (command := paths.COMMANDS.get(name.partition(".")[2])) is None:
            return None
        source = f"import runpy; runpy.run_module('selfright.{command}', run_name='__main__')"
        return compile(source, name, "exec")
