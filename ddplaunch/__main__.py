import sys

from ddplaunch.cli.main import main

sys.exit(main())
