"""--trunc-log writes every step as JSON lines. docs/guide/truncation.md has the format."""

import json
import logging
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.worker.gpu.input_batch import InputBatch

from graft.errors import GraftError

from .estimator import Estimator

logger = logging.getLogger("vllm.graft.draft_trunc")

VERSION = 1
MAX_BYTES = 64 << 20  # then the file becomes FILE.1, in place of an older one
_COEFFICIENTS_EVERY = 100  # steps


class StepLog:
    def __init__(self, path: str, estimator: Estimator | None) -> None:
        self.path, self.estimator = Path(path).expanduser(), estimator
        self.steps_logged = 0
        self.is_broken = False
        try:
            self.path.touch()
        except OSError as error:
            raise GraftError(f"--trunc-log cannot write {path}: {error.strerror}.") from None

    def begin(self, step: int, is_cut: bool, batch: InputBatch) -> None:
        self.step, self.is_cut, starts = step, is_cut, batch.cu_num_logits
        totals = (batch.input_ids[batch.logits_indices] >= 0).cumsum(0)  # -1 is no draft
        self.drafted = totals[starts[1:] - 1] - totals[starts[:-1]]

    def end(self, batch: InputBatch, live: Tensor | None, num_sampled: Tensor) -> None:
        """Logging waits for the GPU, and must come before the drafter's next predictions."""
        if self.is_broken or batch.req_ids[0].startswith("_"):  # vLLM's warm-up requests
            return
        estimator, nothing = self.estimator, num_sampled.new_empty(len(num_sampled), 0)
        columns = {
            "drafted": self.drafted,
            "verified": self.drafted if live is None else live,
            "sampled": num_sampled,
            "confidences": estimator.predictions[batch.idx_mapping] if estimator else nothing,
            "features": estimator.features[batch.idx_mapping] if estimator else nothing,
        }
        with gpu_sync_allowed():
            rows = zip(batch.req_ids, *map(_plain, columns.values()), strict=True)
            records = [
                {"kind": "step", "step": self.step, "cut": self.is_cut, "request": request}
                | dict(zip(columns, values, strict=True))
                for request, *values in rows
                if values[0]
            ]
            if estimator and self.steps_logged % _COEFFICIENTS_EVERY == 0:
                slope, intercepts = _plain(estimator.slope), _plain(estimator.intercepts)
                records.append(
                    {
                        "kind": "estimator",
                        "step": self.step,
                        "slope": slope[0],
                        "intercepts": intercepts,
                    }
                )
        self.steps_logged += 1
        self._append(records)

    def _append(self, records: list[dict[str, Any]]) -> None:
        text = "".join(json.dumps({"version": VERSION} | record) + "\n" for record in records)
        try:
            if self.path.exists() and self.path.stat().st_size + len(text) > MAX_BYTES:
                self.path.replace(f"{self.path}.1")
            with self.path.open("a") as file:
                file.write(text)
        except OSError as error:
            self.is_broken = True
            logger.error("graft: %s cannot be written, so the log stops: %s", self.path, error)


def _plain(values: Tensor) -> list[Any]:
    """The values are rounded for JSON, which also has no NaN or infinity."""
    if values.is_floating_point():
        values = values.cpu().double().nan_to_num().round(decimals=4)
    return values.tolist()
