"""Which of a static job's tasks share a host."""

from __future__ import annotations

from typing import Mapping

from horovod.spark.task import Setting, Task


def group_by_host(tasks: Mapping[str, Task]) -> tuple[dict[str, int], list[Setting]]:
    """Return the slots of each host, and each rank's setting.

    A host goes by the name of its first task, which runs its agent. Task 0's comes first.
    """
    hosts: dict[tuple[str, ...], list[tuple[str, Task]]] = {}
    for name, task in sorted(tasks.items(), key=lambda entry: entry[1].partition):
        hosts.setdefault(task.host, []).append((name, task))
    slots, settings = {}, []
    for members in hosts.values():
        name, first = members[0]
        slots[name] = len(members)
        settings += [task.setting.beyond(first.setting) for _, task in members]
    return slots, settings
