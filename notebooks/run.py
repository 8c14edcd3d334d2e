"""Executes the notebooks, and with --save stores their outputs."""

import argparse
import os
import pathlib

import nbclient
import nbformat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("notebooks", nargs="*", type=pathlib.Path, help="by default all of them")
parser.add_argument("--save", action="store_true", help="write the outputs into the notebooks")
options = parser.parse_args()
# A stored progress bar is a page of carriage returns.
os.environ["TQDM_DISABLE"] = "1"
for path in options.notebooks or sorted(pathlib.Path(__file__).parent.glob("*.ipynb")):
    print(path.name, flush=True)
    notebook = nbformat.read(path, 4)
    nbclient.NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute()
    if options.save:
        nbformat.write(notebook, path)
