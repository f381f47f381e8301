"""Opens a target through the runtime interface."""

from pathlib import Path

from persistor.manifest.spec import CodeRef, FileRef, FixtureSpec
from persistor.runtimes.interface import ModelFile
from persistor.runtimes.protocol import SignatureError
from persistor.runtimes.registry import (
    check_model_file,
    load_runtime,
    runtime_for_file,
    target_spec,
)
from persistor.targets.engines.protocol import Order
from persistor.targets.ports import MisfitError


def _spec(target):
    runtime = target.runtime
    if isinstance(runtime, CodeRef):
        runtime = (runtime.file.path, runtime.name)
    return target_spec(runtime, target.model and target.model.path, target.directory)


def needs_tensorflow(target):
    return (target.runtime or runtime_for_file(target.model.path)) == "tensorflow"


def refuse_missing_extra(target):
    if not str(target.runtime).startswith("cmd:"):
        _spec(target)


def refuse_unusable_file(target):
    if target.model:
        check_model_file(target.model.path, target.runtime, target.signature)


def open_engine(order):
    target = order.target
    path = target.model and target.model.path
    file = ModelFile(
        path,
        order.inputs,
        order.outputs,
        target.signature,
        order.recipe.signature,
        inner_inputs=order.recipe.inputs is not None,
        inner_outputs=order.recipe.outputs is not None or target.outputs is not None,
        explicit_names=set(target.names.values()),
        loader=lambda: _load(path, order),
    )
    try:
        session = load_runtime(_spec(target)).open(file)
    except SignatureError as error:
        raise MisfitError(str(error), target.place("signature")) from error
    run = session.run
    session.run = lambda feeds: (session.reset(), run(feeds))[1]
    return session


def _load(path: Path, order: Order):
    from persistor.goldens.opening import open_spec
    from persistor.goldens.sources import Sources
    from persistor.models.saved_files import is_saved_model

    def _recipe(path: Path, order: Order) -> FixtureSpec:
        entry, signature = order.recipe, order.target.signature
        is_keras = path.suffix.lower() in (".keras", ".h5", ".hdf5")
        return FixtureSpec(
            f"{entry.name} [{order.target.name}]",
            FileRef(path, path.name),
            seed=entry.seed,
            signature=signature or (entry.signature if is_saved_model(path) else None),
            custom_objects=entry.custom_objects if is_keras else {},
            trust=entry.trust,
        )

    return open_spec(_recipe(path, order), Sources(path, {}))
