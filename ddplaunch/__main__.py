import sys

from ddplaunch.base.own_path import drop_working_directory

drop_working_directory()

from ddplaunch.cli.main import main

sys.exit(main())
