from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Task


def QuickTask(key, request, place="", bundle=None):
    return Task(key, request, place, group=bundle, is_quick=bundle is not None)


run_in_bundles = run_tasks
