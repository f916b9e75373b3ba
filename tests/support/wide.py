"""`make test` runs a sample of each costly matrix of cases, and `make test-wide` all of it."""

import os

WIDE = bool(os.environ.get("WIDE_TESTS"))


def wide_only(*cases):
    """Cases that only combine what other cases of the same test, or other tests, show apart."""
    return cases if WIDE else ()


def fewer(count):
    """How many of a test's examples or rounds to run."""
    return count if WIDE else -(-count // 3)


def wide_test(test):
    """For a whole test that needs servers or workers of its own."""
    test.__test__ = WIDE
    return test
