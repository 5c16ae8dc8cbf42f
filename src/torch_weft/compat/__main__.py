"""`python -m torch_weft.compat script.py [arguments]` runs a torch_xla script as it is."""

import argparse

from torch_weft.compat import install
from torch_weft.launcher import programs


def main() -> None:
    parser = argparse.ArgumentParser("python -m torch_weft.compat", description=__doc__)
    programs.add_arguments(parser)
    run = programs.chosen(parser, parser.parse_args())
    install()
    run()


if __name__ == "__main__":
    main()
