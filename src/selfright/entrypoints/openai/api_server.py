"""`python -m selfright.entrypoints.openai.api_server`: vLLM's other name for `selfright serve`."""

import sys

from selfright.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    sys.exit(main())
