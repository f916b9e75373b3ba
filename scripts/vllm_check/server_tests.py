"""vLLM's end-to-end tests of its OpenAI server, and a report of their failures by cause."""

import subprocess
from collections import Counter, defaultdict

from scripts.vllm_check import exclusions
from scripts.vllm_check.workspace import SELFRIGHT_RUN, SOURCE, Results, environment

LEAST_SHARE = 0.95


def check_server_tests(options):
    Results("tests").start(options)
    options_of_pytest = [
        *("-c", "/dev/null", "--rootdir", SOURCE, "--confcutdir", SOURCE / "tests/entrypoints"),
        *("-p", "scripts.vllm_check.plugin", "-p", "pytest_asyncio.plugin", "-p", "pytest_timeout"),
        *("--timeout", "300", "--continue-on-collection-errors", "-k", options.k),
        *("-q", "--tb", "short", "--no-summary", "-W", "ignore"),
    ]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [*SELFRIGHT_RUN, "-m", "pytest", *options_of_pytest, exclusions.FOLDER]
    subprocess.run(command, cwd=SOURCE, env=environment() | variables)
    return report()


def report():
    outcomes, left_out, failures = Counter(), Counter(), defaultdict(list)
    for name, entry in Results("tests").read().items():
        if "::" not in name and (entry["outcome"] == "passed" or exclusions.of_file(name)):
            continue  # a file counts only if it cannot be imported
        if why := exclusions.of_test(name):
            left_out[f"they need {why}"] += 1
        elif entry["outcome"] == "skipped":
            left_out["they skip themselves"] += 1
        else:
            outcomes[entry["outcome"]] += 1
            if entry["outcome"] == "failed":
                failures[entry["message"].partition("\n")[0][:240]].append(name)
    for cause, names in sorted(failures.items(), key=lambda pair: -len(pair[1])):
        functions = dict.fromkeys(name.partition("[")[0] for name in names)
        print(f"{len(names)} failed: {cause}", *functions, sep="\n    ")
    for why, files in exclusions.FILES.items():
        print(f"{len(files.split())} files are left out: they need {why}.")
    for why, count in left_out.items():
        print(f"{count} tests are left out: {why}.")
    passed, total = outcomes["passed"], outcomes.total()
    share = passed / max(total, 1)
    print(f"{passed} of the other {total} pass: {share:.1%}. {outcomes['not run']} have not run.")
    return share >= LEAST_SHARE
