"""Quieten a script. This module imports nothing heavy, so that it can run before the libraries that warn."""

import logging


def init_zero_verbose() -> None:
    """Log only errors, and make warnings part of the log."""
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    logging.captureWarnings(True)
