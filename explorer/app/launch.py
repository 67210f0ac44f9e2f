"""The command line's options, on their way to the dashboard's kernel.

Voilà passes nothing to a kernel but the environment.
"""

import atexit
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from explorer import reader
from explorer.app.state.setup import MODELS, Document
from explorer.app.widget import Explorer
from explorer.policies import Policy, Sink
from explorer.policies.opening import open_policy

_VARIABLE = "SINK_EXPLORER_LAUNCH"


@dataclass(frozen=True)
class Launch:
    model: str = MODELS[0]
    sinks: int = 4
    window: int = 60
    device: str = "auto"
    dtype: str = "auto"
    memory_mb: float = 512
    text: str | None = None  # a path
    encoding: str | None = None
    policy_file: str | None = None  # a path, in place of `sinks` and `window`

    def export(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self))


def dashboard() -> Explorer:
    if _VARIABLE in os.environ:
        # This kernel has nothing to save, and taking its widgets down one by one prints errors.
        atexit.register(os._exit, 0)
    launch = Launch(**json.loads(os.environ.get(_VARIABLE, "{}")))
    policy: Policy = Sink(launch.sinks, launch.window)
    fault = ""
    if launch.policy_file:
        try:
            policy = open_policy(launch.policy_file)
        except ValueError as error:  # it was readable at launch, but may have changed since
            fault = str(error)
    explorer = Explorer(
        launch.model,
        policy=policy,
        device=launch.device,
        dtype=launch.dtype,
        memory_mb=launch.memory_mb,
    )
    explorer.screen.launch = repr(launch)
    if launch.text:
        try:
            decoded = reader.read_file(launch.text, launch.encoding)
        except ValueError as error:  # it was readable at launch, but may have changed since
            explorer.session.error = str(error)
        else:
            explorer.session.read(Document(Path(launch.text).name, decoded.text, decoded.note))
    if fault:
        explorer.session.error = fault
    return explorer
