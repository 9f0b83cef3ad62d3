"""What a config takes from the run that has begun in its work folder."""

import datetime
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from framework.config import Config
from framework.config.sections import Section
from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime
from framework.run.changed_defaults import keep_earlier_defaults
from framework.run.work_folder import WorkFolder


@dataclass(eq=False)
class BegunRun:
    """Gives the run in a work folder the values that it began with, where a config leaves them open.

    Most of these are in the table `CHANGED_DEFAULTS`. The others depend on the model, the device or the day.

    Attributes:
        folder: The work folder.
        state: The run's state in its present form, or None if no run is continued.
        is_own: Whether that is the run's own folder, and not the one that `train.resume_from` lies in.
        kept: The keys for which the run has another value than a new one would get, with that value.
    """

    folder: WorkFolder
    state: Mapping[str, Any] | None
    is_own: bool = True
    kept: dict[str, object] = field(default_factory=dict)

    @classmethod
    def find(cls, work_dir: str, resumes: bool, resume_from: str | None) -> "BegunRun":
        """Look for a run in `work_dir` if one `resumes`, or else at `resume_from`. All ranks call it together."""
        folder = WorkFolder(work_dir)
        state = distributed.run_on_main(folder.saved_state) if resumes else None
        if state is not None or resume_from is None:
            return cls(folder, state)
        named = Path(resume_from).expanduser()
        checkpoints = next((path for path in (named, named.parent) if path.name == "checkpoints"), None)
        other = WorkFolder(str(checkpoints.parent if checkpoints else named))
        return cls(other, distributed.run_on_main(other.saved_state), is_own=False)

    def stored(self, key: str) -> object:
        """Return the value that the run has at a dotted key, or None."""
        return Config(self.state["config"]).safe_get(key) if self.state else None

    def keep_defaults(self, values: Section, given: Config) -> None:
        """Put the earlier defaults of the table into `values`, which has today's."""
        if self.state:
            self.kept |= {key: self.stored(key) for key in keep_earlier_defaults(values, given, self.state["config"])}

    def keeps(self, key: str, earlier: object) -> bool:
        """Return whether the run has the value `earlier` at `key`, and if so, note that it keeps it."""
        if self.state and self.stored(key) == earlier:
            self.kept[key] = earlier
        return key in self.kept

    def keeps_rate_of_full_weights(self, rate: float) -> bool:
        """Return whether the run is from before unbiased rounding, and continued an adapter at this `rate`."""
        is_earlier = self.state is not None and "step" in self.state and not self.state["keeps_small_updates"]
        return is_earlier and self.keeps("train.optimizer.lr", rate)

    def runtime(self, automatic: Runtime) -> Runtime:
        """Return the runtime for a precision of `auto`, which was fp32 on a card without bf16."""
        if self.state and self.state["began_in"] == "fp32" and automatic.precision == "fp16":
            self.kept["train.precision"] = "fp32"
            return replace(automatic, precision="fp32", precision_reason="as the run in the work folder began")
        return automatic

    def first_day(self) -> str:
        """Return the day on which the run began, which is today for a new one. All ranks call it together."""
        return str(self.stored("preprocessor.date") or distributed.run_on_main(self._day_of_config))

    def announcement(self) -> str | None:
        """Return a sentence that says which earlier defaults the run keeps, if it keeps any."""
        if not self.kept:
            return None
        listed = " ".join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in self.kept.items())
        return f"the run in '{self.folder.path}' keeps the defaults that it began with: {listed}"

    def _day_of_config(self) -> str:
        path = self.folder.path / "config.json"
        is_begun = self.state is not None and path.exists()
        return (datetime.date.fromtimestamp(path.stat().st_mtime) if is_begun else datetime.date.today()).isoformat()
