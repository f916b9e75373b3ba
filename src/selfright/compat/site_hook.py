"""Answers `import vllm` with Selfright. A copy of this file is a child process's sitecustomize.

It runs in every Python that the program starts, so it imports nothing until vllm is asked for.
"""

import sys


class VllmFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name.partition(".")[0] != "vllm":
            return None
        from selfright.compat.importing import vllm_spec

        return vllm_spec(name)


def install() -> None:
    """Ahead of the other finders, so that an installed vLLM, or a checkout of it, is not found."""
    if all(getattr(finder, "__name__", None) != VllmFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, VllmFinder)


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first on its path, and the host or a tool may have its own."""
    import os
    from importlib.machinery import PathFinder

    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = hidden = module_from_spec(spec)
        spec.loader.exec_module(hidden)


if __name__ == "sitecustomize":
    install()
    _run_hidden_sitecustomize()
