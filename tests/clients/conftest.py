"""These tests need packages that the project does not: `tests/clients/run` runs them."""

import os

collect_ignore_glob = [] if os.environ.get("SELFRIGHT_CLIENTS_URL") else ["test_*.py"]
