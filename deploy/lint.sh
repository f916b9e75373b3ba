#!/bin/sh
# Lints the deployment files, with no Docker engine or cluster. It needs hadolint, actionlint and
# systemd, and `pip install kubernetes-validate cibuildwheel promql-parser`.
set -eu
cd "$(dirname "$0")/.."

hadolint deploy/Dockerfile deploy/Dockerfile.cuda
actionlint .github/workflows/wheels.yml
kubernetes-validate --strict deploy/kubernetes.yaml
# The unit's program need not be installed here.
unit="$(mktemp -d)/selfright.service"
sed 's|/opt/selfright/bin/selfright|/bin/true|' deploy/selfright.service >"$unit"
systemd-analyze verify "$unit"
rm -r "$(dirname "$unit")"
cibuildwheel --config-file deploy/cibuildwheel.toml --platform linux --print-build-identifiers
python - <<'END'
import json

import promql_parser

with open("deploy/grafana.json") as file:
    for panel in json.load(file)["panels"]:
        for target in panel["targets"]:
            promql_parser.parse(target["expr"].replace("$__rate_interval", "1m"))
END
