"""A pytest plug-in that leaves slow tests, or most of their cases, to `make test-wide`."""

from collections import defaultdict

from tests.support.wide import WIDE


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "wide(sample=0): a slow test, of whose cases `make test` runs only so many"
    )


def pytest_collection_modifyitems(config, items):
    """A sample is spread evenly over a test's cases. A test that is named by its id always runs."""
    if WIDE or any("::" in argument for argument in config.args):
        return
    cases = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("wide"):
            cases[item.nodeid.partition("[")[0], marker.kwargs.get("sample", 0)].append(item)
    left_out = set()
    for (_, sample), every in cases.items():
        left_out |= set(every) - {every[at * len(every) // sample] for at in range(sample)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
