"""Limits a binary to the symbol versions of RHEL 9's C and C++ runtimes."""

from __future__ import annotations

import io
import struct
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashTable

NEWEST = {"GLIBC": (2, 34), "GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)}

# GCC 12 gave condition_variable::wait a second version, which lets pthread_cancel through. We
# cancel no thread, and every libstdc++ has the first.
_EARLIER = {"_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE": "GLIBCXX_3.4.11"}


def fit_to_oldest(file: Path) -> None:
    """Patch the file to use earlier versions of symbols that are too new, or exit naming them."""
    content = bytearray(file.read_bytes())
    elf: Any = ELFFile(io.BytesIO(content))
    needs = elf.get_section_by_name(".gnu.version_r")
    if needs is None:
        return
    library_offset = needs["sh_offset"]
    for library, versions in needs.iter_versions():
        offset = library_offset + library["vn_aux"]
        for version in versions:
            if _is_too_new(version.name):
                symbols = _symbols_of(elf, version["vna_other"])
                earlier = {_EARLIER.get(symbol, "") for symbol in symbols}
                if len(earlier) != 1 or "" in earlier:
                    raise SystemExit(
                        f"{file.name} needs {version.name} for {', '.join(symbols)}, which RHEL 9 "
                        "lacks. Build the wheel on Debian 12"
                    )
                name = earlier.pop().encode()
                assert len(name) == len(version.name)
                start = needs.stringtable["sh_offset"] + version["vna_name"]
                content[start : start + len(name)] = name
                struct.pack_into("=I", content, offset, ELFHashTable.elf_hash(name))
            offset += version["vna_next"]
        library_offset += library["vn_next"]
    file.write_bytes(content)


def _is_too_new(version: str) -> bool:
    family, _, number = version.partition("_")
    if family not in NEWEST:
        return False
    return not number[0].isdigit() or tuple(map(int, number.split("."))) > NEWEST[family]


def _symbols_of(elf: Any, version_index: int) -> list[str]:
    symbols = elf.get_section_by_name(".gnu.version").iter_symbols()
    return [symbol.name for symbol in symbols if symbol["ndx"] == version_index]
