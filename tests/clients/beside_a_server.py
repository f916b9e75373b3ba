"""Runs a command while a server is up, with every client's telemetry and tracing switched off."""

import os
import subprocess
import sys

from tests.support.server import Server

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
    "WANDB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}


def main(command):
    flags = ("--served-model-name", "model", "--api-key", "key", "--max-model-len", 2048)
    with Server(MODEL, *flags, "--enable-tokenizer-info-endpoint") as server:
        address = {
            "SELFRIGHT_CLIENTS_URL": server.url,
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_BASE": f"{server.url}/v1",
            "OPENAI_API_KEY": "key",
        }
        status = subprocess.call(command, env=os.environ | QUIET | address)
    complaints = [line for line in server.log.splitlines() if not line.startswith("INFO")]
    if complaints:
        print("The server's log has more than INFO lines:", *complaints, sep="\n")
    return status or bool(complaints)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
