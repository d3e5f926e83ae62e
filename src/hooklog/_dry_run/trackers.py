"""Keeps the script's values and models from the servers of trackers and from the Hub."""

from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlparse

from hooklog._dry_run.patching import Function, intercept, intercept_if_present
from hooklog._dry_run.session import Session

# These also reach programs that are not Python.
VARIABLES = {
    "WANDB_MODE": "disabled",
    "WANDB_LOG_MODEL": "false",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_AUTO_LOG_DISABLE": "1",  # this disables every experiment, whatever its arguments
    "COMET_ERROR_TRACKING_ENABLE": "0",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
}
# For each module: its functions, and the arguments that each gets whatever the script passes. With
# None, the function is not called at all.
SWITCHES: dict[str, dict[str, dict[str, object] | None]] = {
    "wandb": {"init": {"mode": "disabled"}},
    "comet_ml": {"start": {"online": False}, "login": None},
    "neptune": {"Run.__init__": {"mode": "debug", "with_id": None}},
    "neptune.internal.backends.factory": {"get_backend": {"mode": "debug"}},  # projects and models
    "swanlab": {"init": {"mode": "disabled"}, "login": None},
    "keras": {"callbacks.RemoteMonitor.on_epoch_end": None},
    "transformers.trainer": {"Trainer.push_to_hub": None},
    "transformers.utils.hub": {"PushToHubMixin.push_to_hub": None},
    "huggingface_hub.hub_mixin": {"ModelHubMixin.push_to_hub": None},
}


def switch_off(module: Any) -> None:
    """Change the functions that `SWITCHES` has for `module`."""

    def call(forced: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return None if forced is None else original(*args, **kwargs | forced)

    for name, forced in SWITCHES[module.__name__].items():
        intercept_if_present(module, name, partial(call, forced))


def replace_mlflow_servers(session: Session, module: Any) -> None:
    """Put a temporary store in place of each server. The overlay redirects a local store."""

    @intercept(module.StoreRegistry, "get_store_builder")
    def builder(original: Function, registry: Any, store_uri: str) -> Any:
        if _is_local(store_uri):
            return original(registry, store_uri)
        folder = (session.folder / "mlruns").as_uri()
        if registry.group_name == "mlflow.tracking_store":
            return lambda **_: _lenient_store(folder)
        return lambda **_: original(registry, folder)(store_uri=folder, tracking_uri=folder)


def keep_mlflow_artifacts(session: Session, module: Any) -> None:
    """Drop uploads of artifacts, which even a run in a local store may send to a bucket."""

    @intercept(module.ArtifactRepositoryRegistry, "get_artifact_repository")
    def get(original: Function, registry: Any, artifact_uri: str, *args: Any, **kw: Any) -> Any:
        repository = original(registry, artifact_uri, *args, **kw)
        if not _is_local(artifact_uri) and not artifact_uri.startswith(("runs:", "models:")):
            for name in ("log_artifact", "log_artifacts", "delete_artifacts"):
                setattr(repository, name, lambda *_, **__: None)
        return repository


def _is_local(uri: str) -> bool:
    return urlparse(uri).scheme in ("", "file", "sqlite") and not uri.startswith("databricks")


def _lenient_store(folder: str) -> Any:
    """MLflow's file store, made to accept the names and ids that only a server would."""
    from unittest import mock  # slow to import

    from mlflow.store.tracking.file_store import FileStore

    store: Any = FileStore(folder, folder)  # type: ignore[no-untyped-call]

    def write(original: Function, *args: Any) -> None:
        with suppress(OSError):  # `loss` is a file, so `loss/aux` cannot be
            original(*args)

    for name in ("_log_run_metric", "_log_run_param", "_set_run_tag"):
        intercept(store, name)(write)

    @intercept(store, "get_experiment")
    def get_experiment(original: Function, experiment_id: Any) -> Any:
        if experiment_id and not store._has_experiment(str(experiment_id)):
            store._create_experiment_with_id(str(experiment_id), str(experiment_id), None, None)
        return original(experiment_id)

    @intercept(store, "_find_run_root")
    def find_run(original: Function, run_id: str, *args: Any, **kwargs: Any) -> Any:
        """The script may resume a run that only the server has."""
        if original(run_id, *args, **kwargs)[1] is None:
            with mock.patch("uuid.uuid4", return_value=mock.Mock(hex=run_id)):
                store.create_run(None, "", 0, [], None)
        return original(run_id, *args, **kwargs)

    return store
