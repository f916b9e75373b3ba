"""Runs the import statements of each example that uses vllm, and nothing else of it."""

import ast
import re
import sys

from scripts.vllm_check.workspace import SOURCE, Results
from selfright.compat import importing


def main():
    results = Results("imports")
    results.file.unlink(missing_ok=True)
    for file in sorted((SOURCE / "examples").rglob("*.py")):
        source = file.read_text()
        if re.search(r"^\s*(from|import) vllm\b", source, re.MULTILINE):
            results.add(str(file.relative_to(SOURCE / "examples")), *_outcome(file, source))


def _outcome(file, source):
    module, names = ast.parse(source), {}
    module.body = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
    sys.path.insert(0, str(file.parent))
    try:
        exec(compile(module, str(file), "exec"), names)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    finally:
        sys.path.remove(str(file.parent))
    return "passed", " ".join(k for k, v in names.items() if isinstance(v, importing.Refused))


if __name__ == "__main__":
    main()
