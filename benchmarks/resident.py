"""A calibrated model in this process, for benchmarks of the daemon's parts."""

from pathlib import Path

import platformdirs

from resect_server.elicit.knowledge import Subject
from resect_server.elicit.vectors import NameSpace
from resect_server.model.calibration import calibration_for
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.devices import choose_devices
from resect_server.model.network import Network, View
from resect_server.progress import silent


def subject_of(model: str, cache_dir: Path | None = None) -> Subject:
    base = View(Network(Checkpoint(model), *choose_devices("auto")))
    calibration = calibration_for(base, cache_dir or platformdirs.user_cache_path("resect"), silent)
    return Subject(base.roughly(), calibration, NameSpace(base, calibration))
