"""Time `read_table`, told nothing, against `pandas.read_csv`, told the right options.

python benchmarks/read_table.py [--rows 1000000] [--repeats 3]
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import jaxbp as bp

COLUMNS = 20
# Each case: whether it has gaps and text features, then the options to write and to read it with.
CASES = {
    "numbers and a label": (False, {}, {}),
    "gaps and text, UTF-8": (True, {"na_rep": "NA"}, {}),
    "semicolons, cp1252, CRLF": (
        True,
        {"sep": ";", "decimal": ",", "encoding": "cp1252", "lineterminator": "\r\n"},
        {"sep": ";", "decimal": ",", "encoding": "cp1252"},
    ),
}


def make_frame(rows, mixed):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{i}": rng.normal(size=rows).round(4) for i in range(COLUMNS - 1)})
    if mixed:
        frame = frame.mask(rng.random(frame.shape) < 0.01)
        frame["x0"] = rng.choice(["Zürich", "Köln", "München", "Berlin"], rows)
        frame["x1"] = rng.choice(["small", "medium", "large"], rows)
    return frame.assign(label=rng.choice(["red", "green", "blue"], rows))


def timed(read):
    start = time.perf_counter()
    result = read()
    return time.perf_counter() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(f"{args.rows:,} rows of {COLUMNS} columns, best of {args.repeats}, pandas {pd.__version__}")
    print(f"{'file':26}{'read_csv':>10}{'read_table':>12}{'ratio':>7}{'to one thread':>15}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for name, (mixed, writing, reading) in CASES.items():
            make_frame(args.rows, mixed).to_csv(path, index=False, **writing)
            theirs = serial = ours = float("inf")
            for _ in range(args.repeats):
                seconds, frame = timed(partial(pd.read_csv, path, **reading))
                theirs = min(theirs, seconds)
                # pandas 3.1 parses a path on several threads, but an open file on one.
                with path.open("rb") as file:
                    serial = min(serial, timed(partial(pd.read_csv, file, **reading))[0])
                seconds, table = timed(partial(bp.data.read_table, path))
                ours = min(ours, seconds)
            np.testing.assert_array_equal(table.x[:, 2:], frame.iloc[:, 2:-1].to_numpy())
            np.testing.assert_array_equal(
                np.array(table.class_names)[table.labels], frame["label"].to_numpy()
            )
            print(
                f"{name:26}{theirs:9.2f}s{ours:11.2f}s{ours / theirs:7.2f}{ours / serial:15.2f}", flush=True
            )


if __name__ == "__main__":
    main()
