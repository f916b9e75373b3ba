import sys

from selfright.cli.main import main

sys.exit(main())
