import sys

from ddplaunch.own_path import drop_working_directory

drop_working_directory()

from ddplaunch.cli.main import main  # noqa: E402

sys.exit(main())
