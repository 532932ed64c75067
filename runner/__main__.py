import os
import sys

# `python -m` would let the working directory, which may be a stranger's run folder, stand in for any library.
if sys.path[:1] == [os.getcwd()] and not __file__.startswith(f"{sys.path[0]}/runner/"):  # noqa: PTH109
    del sys.path[0]

from runner.cli.main import main

sys.exit(main())
