"""Times gaussjax beside its peers, and prints a Markdown table of ratios."""

import argparse
import importlib.metadata
import json
import os
import pathlib
import platform
import re
import statistics

import jax

from .measure import Torch, measure
from .rows import all_rows

COLUMNS = "Row|Ours, ms|Fastest peer, ms|Ratio|Floor|Without PyTorch|Compile, s|Temporary, MB"


def line(result):
    ours, peer = result["ours"], result["peer"]
    missed = " missed" if result["ratio"] < result["floor"] else ""
    cells = [
        result["row"],
        f"{ours['ms']:.3g}",
        f"{peer['ms']:.3g} {peer['library']}",
        f"{result['ratio']:.2f}",
        f"{round(result['floor'], 2):g}{missed}",
        f"{result['jax_ratio']:.2f}",
        *(f"{ours[cost]:.1f}" if cost in ours else "" for cost in ("compile_s", "temporary_mb")),
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each row's count")
    parser.add_argument("--torch-python", help="a Python that has PyTorch; else it is left out")
    parser.add_argument("--json", type=pathlib.Path, help="also write every figure here")
    options = parser.parse_args()
    rows = [row for row in all_rows(options.scale) if re.search(options.only, row.name)]
    if not rows:
        parser.error(f"no row matches {options.only!r}")

    torch = Torch(options.torch_python) if options.torch_python else None
    setting = {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("jax", "numpyro", "distrax")},
        "torch": torch.version if torch else "not run",
    }
    print(", ".join(f"{name} {value}" for name, value in setting.items()), end="\n\n")
    print(f"| {COLUMNS.replace('|', ' | ')} |\n{'|---' * len(COLUMNS.split('|'))}|")
    results = []
    for row in rows:
        results.append(measure(row, torch))
        print(line(results[-1]), flush=True)
        if options.json:
            options.json.write_text(json.dumps({"setting": setting, "rows": results}, indent=1))
    met = sum(result["ratio"] >= result["floor"] for result in results)
    mean = statistics.geometric_mean(result["ratio"] for result in results)
    print(f"\n{met} of {len(results)} floors met; geometric mean of the ratios {mean:.2f}.")
    if torch:
        torch.close()


if __name__ == "__main__":
    main()
