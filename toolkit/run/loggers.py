"""Sending `metrics.jsonl` on to TensorBoard, Weights & Biases or MLflow, through TorchRL's loggers."""

import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from filelock import FileLock

from toolkit.errors import notice, require_extra
from toolkit.files import cache_folder
from toolkit.store.folder import RunFolder
from toolkit.store.rows import Row, read_rows

_PROJECT = "actor-critic-toolkit"
_SECONDS_TO_FINISH = 20.0
# MLflow's own retries take four minutes for each request to a dead server, and training would wait for them.
_MLFLOW_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


class _Opened(NamedTuple):
    write: Callable[[Row, int], object]
    close: Callable[[bool], object]
    first_frames: int  # it has all rows before these


def require_logger(name: str) -> None:
    if name != "none":
        require_extra(f"--logger {name}", name, name)


class Dashboard:
    """On opening, it is sent the rows that it lacks. So a resumed run goes on with one curve, with no gap."""

    def __init__(self, name: str, folder: RunFolder, recipe: str, settings: dict[str, Any]) -> None:
        self._name = name
        self._opened: _Opened | None = None
        if name == "none":
            return
        open_logger = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}[name]
        try:
            self._opened = open_logger(folder, {"recipe": recipe} | settings)
        except Exception as error:
            notice(f"warning: {name} did not start ({error}). The run goes on, and a resume sends its rows.")
        for row in read_rows(folder.metrics):
            self.write(row)

    def write(self, row: Row) -> None:
        if self._opened and row["frames"] >= self._opened.first_frames:
            with self._sparing_the_run():
                self._opened.write(row, int(row["frames"]))

    def close(self, failed: bool = False) -> None:
        opened, self._opened = self._opened, None
        if opened:
            with self._sparing_the_run():
                opened.close(failed)

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            notice(f"warning: {self._name} failed ({error}). The run goes on, and a resume sends the rest.")
            self.close(failed=True)


def _tensorboard(folder: RunFolder, settings: dict[str, Any]) -> _Opened:
    from torchrl.record.loggers import TensorboardLogger

    home, listing = folder.path.resolve() / "tensorboard", folder.path / "tensorboard-files"
    found = set(home.glob("events.out.tfevents.*"))
    # This run's earlier files may hold rows that the resume has dropped. Other programs' files stay.
    names = listing.read_text().split() if listing.exists() else []
    for old in found:
        if old.name in names:
            old.unlink()
    logger = TensorboardLogger("tensorboard", str(home.parent))
    listing.write_text("\n".join(file.name for file in set(home.glob("events.out.tfevents.*")) - found))
    return _Opened(logger.log_metrics, lambda _: logger.experiment.close(), 0)


def _wandb(folder: RunFolder, settings: dict[str, Any]) -> _Opened:
    from torchrl.record.loggers import WandbLogger

    id_file = folder.path / "wandb-id"
    if not id_file.exists():
        id_file.write_text(uuid.uuid4().hex[:12])
    logger = WandbLogger(
        _run_name(folder),
        save_dir=folder.path.resolve(),
        id=id_file.read_text().strip(),
        project=os.environ.get("WANDB_PROJECT", _PROJECT),
        log_env_packages=False,
        settings={"finish_timeout": _SECONDS_TO_FINISH},  # with the network gone, it would wait for ever
    )
    logger.log_hparams(settings)
    return _Opened(
        lambda row, frames: logger.log_metrics(row, frames, override_global_step=True),
        lambda failed: logger.experiment.finish(exit_code=int(failed)),
        logger.experiment.step,
    )


def _mlflow(folder: RunFolder, settings: dict[str, Any]) -> _Opened:
    for name, value in _MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import mlflow
    from torchrl.record.loggers import MLFlowLogger

    id_file = folder.path / "mlflow-id"
    if id_file.exists():
        os.environ["MLFLOW_RUN_ID"] = id_file.read_text().strip()  # TorchRL's logger takes no run id
    try:
        address = os.environ.get("MLFLOW_TRACKING_URI", f"sqlite:///{os.path.abspath('mlflow.db')}")
        with FileLock(cache_folder() / "mlflow.lock"):  # a sweep's runs would all create the store at once
            logger = MLFlowLogger(os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT), address)
    finally:
        os.environ.pop("MLFLOW_RUN_ID", None)
    if not id_file.exists():
        id_file.write_text(logger.experiment.info.run_id)
        mlflow.set_tag("mlflow.runName", _run_name(folder))
        mlflow.log_params(settings)  # TorchRL's `log_hparams` needs OmegaConf

    def write(row: Row, frames: int) -> None:
        logger.log_metrics({re.sub(r"[^\w./ -]", "_", name): value for name, value in row.items()}, frames)

    logged = int(logger.experiment.data.metrics.get("frames", -1))
    return _Opened(write, lambda failed: mlflow.end_run("FAILED" if failed else "FINISHED"), logged + 1)


def _run_name(folder: RunFolder) -> str:
    return "/".join(folder.path.resolve().parts[-2:])  # a sweep's runs are all named seed-N
