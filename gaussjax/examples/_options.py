"""The command-line options that the examples share."""

import argparse
import pathlib


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError(f"must be in 0…{2**32 - 1}, got {text}")
    return int(text)


def new_file(text: str) -> pathlib.Path:
    path = pathlib.Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must name a file in an existing folder, got {path}")
    return path


def parser_for(
    name: str, description: str | None, epochs: int | None = None
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m gaussjax.examples.{name}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    if epochs is not None:
        parser.add_argument("--epochs", type=positive, default=epochs, help="passes over the data")
    parser.add_argument("--seed", type=seed, default=0, help="for everything that is random")
    return parser
