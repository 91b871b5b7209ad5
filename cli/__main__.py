"""`python -m icl_lightning.cli`, for launchers such as torchrun."""

from .main import main

if __name__ == "__main__":
    main()
