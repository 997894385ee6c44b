"""The variables with which PyPI's mpi4py takes each of Debian's two MPIs."""

import sysconfig
from pathlib import Path

VENDORS = ("Open MPI", "MPICH")


def mpi_variables(vendor):
    if vendor == "Open MPI":
        return {"MPI4PY_MPIABI": "openmpi"}
    # mpi4py knows MPICH's library by its usual name, which Debian has changed.
    folder = Path(sysconfig.get_path("data"), "mpich-by-its-usual-name")
    link = folder / "libmpi.so.12"
    if not link.is_symlink():
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
        link.symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    return {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": str(folder)}
