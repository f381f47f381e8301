from dataclasses import replace

from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Task


def run_in_lanes(steps, execution, lanes):
    def grouped(step):
        is_related = isinstance(step, Task) and step.key.name in lanes
        return replace(step, group=lanes[step.key.name]) if is_related else step

    return run_tasks(map(grouped, steps), execution)
