"""`python -m ipycudaguard SCRIPT [ARG...]`"""

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # A user's `random.py` in this folder is for their script, and not for us.
    from ipycudaguard.script.command import main

    main(sys.argv[1:])
