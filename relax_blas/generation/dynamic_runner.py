"""Runs `start` and `extend`, which dynamic_tracing.py defines, on one sequence at a time."""

from collections.abc import Callable
from itertools import cycle

import numpy as np
import tvm
from tvm.runtime import Tensor

from .requests import Request
from .runtime import CompiledModel, Scratch
from .sampling import Sampled, sample_on_host
from .scheduler import Limits, Scheduler, Step


class DynamicRunner:
    def __init__(self, model: CompiledModel) -> None:
        self._model, self.on_device = model, model.on_device
        length = model.manifest.max_length
        self.limits = Limits(length, step_tokens=length, sequences=1)
        # A step reads the results of the one before, and some of the first step's for ever.
        self._first, *later = (Scratch(model.device) for _ in range(3))
        self._later, self._cache = cycle(later), list[Tensor]()

    def can_run_ahead(self, _: Step[Request]) -> bool:
        return False

    def launch(self, step: Step[Request], _: Scheduler[Request]) -> Callable[[], Sampled]:
        model = self._model
        ids = tvm.runtime.tensor(np.array([step.ids]), model.device)
        if step.admitted:
            name, scratch, self._cache = "start", self._first, []
        else:
            name, scratch = "extend", next(self._later)
        model.wait()
        logits, *self._cache = scratch.call(model.vm[name], [ids, *self._cache, *model.weights])
        model.wait()
        sampled = sample_on_host(logits.numpy(), step)
        return lambda: sampled
