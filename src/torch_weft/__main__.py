"""`python -m torch_weft`."""

from torch_weft.launcher.command import main

if __name__ == "__main__":
    main()
