"""KERNEL_TEST_MODULE names another build of the native module to test: see scripts/."""

import importlib.util
import os
import sys

if path := os.environ.get("KERNEL_TEST_MODULE"):
    import selfright.backends.cpu

    spec = importlib.util.spec_from_file_location("selfright.backends.cpu._native", path)
    assert spec.name not in sys.modules, "the installed module was loaded first"
    sys.modules[spec.name] = selfright.backends.cpu._native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
