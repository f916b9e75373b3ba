"""Runs vLLM's own examples and server tests, and lm-eval, under `selfright run`.

vLLM's source package, the libraries that it needs and the results are kept in the user's cache.
"""

import argparse
import sys

from scripts.vllm_check import stand_ins, workspace
from scripts.vllm_check.evaluation import check_lm_eval
from scripts.vllm_check.examples import check_examples, check_imports
from scripts.vllm_check.server_tests import check_server_tests

CHECKS = {
    "imports": check_imports,
    "examples": check_examples,
    "tests": check_server_tests,
    "lm-eval": check_lm_eval,
}


def main():
    parser = argparse.ArgumentParser("python -m scripts.vllm_check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--resume", action="store_true", help="keep the results that there are")
    parser.add_argument("--failed", action="store_true", help="keep all of them but the failures")
    parser.add_argument("-k", default="", help="only the server tests with this in their name")
    parser.add_argument("--chat-model", default=stand_ins.CHAT_MODEL, help="a size of SmolLM2")
    options = parser.parse_args()
    workspace.prepare()
    stand_ins.prepare(options.chat_model)
    short = [name for name in options.only if not CHECKS[name](options)]
    print(f"The results are in {workspace.CACHE}.")
    sys.exit(f"Short of the mark: {', '.join(short)}." if short else 0)


if __name__ == "__main__":
    main()
