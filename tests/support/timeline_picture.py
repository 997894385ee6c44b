"""Records a job with a straggler, and draws its timeline for the manual."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from launcher_harness import CHECKOUT, run
from matplotlib.patches import Patch
from own_job import python
from perfetto_reader import Slice, read_slices

STEPS, SHOWN = 12, 5
COLOURS = {"NEGOTIATE_ALLREDUCE": "#e69f00", "ALLREDUCE": "#0072b2"}
TRAIN = f"""
    import numpy, horovod.numpy as hvd
    hvd.init()
    gradients = numpy.ones(2_000_000, "float32")
    for step in range({STEPS}):
        time.sleep(0.06 if hvd.rank() == 2 else 0.02)
        hvd.allreduce(gradients, name="gradients")
"""


def record() -> list[Slice]:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        run("-np=4", f"--timeline-filename={trace}", *python(TRAIN)).check_returncode()
        return [each for each in read_slices(trace) if each.name in COLOURS]


def draw(slices: list[Slice], path: Path) -> None:
    ranks = sorted({each.rank for each in slices})
    ends = [each.end for each in slices if (each.rank, each.name) == (ranks[0], "ALLREDUCE")]
    origin = ends[-SHOWN - 1] + 0.005
    figure, axes = plt.subplots(figsize=(9, 2.6), layout="constrained")
    for each in slices:
        width, left = 1e3 * (each.end - each.start), 1e3 * (each.start - origin)
        axes.barh(ranks.index(each.rank), width, 0.6, left, color=COLOURS[each.name])
    axes.set(xlim=(0, 1e3 * (ends[-1] - origin) + 5), xlabel="Milliseconds")
    axes.set_title(slices[-1].operation, loc="left")
    axes.set_yticks(range(len(ranks)), ranks)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    axes.legend(handles=handles, ncols=2, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(record(), CHECKOUT / "docs/guides/timeline.png")
