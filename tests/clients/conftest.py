"""These tests need packages that the project does not: `make test-clients` runs them."""

import os

collect_ignore_glob = [] if os.environ.get("SELFRIGHT_CLIENTS_URL") else ["test_*.py"]
