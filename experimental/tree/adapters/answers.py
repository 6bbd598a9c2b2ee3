"""For --memory, the scheduler notes who owns each request, and what the finished ones answered.

Only the scheduler knows a request's cache salt, and where its answer really ended. It sends both
in a step's plan, so every rank learns the same things at the same time.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from graft.engine.privacy import is_private

from ..candidates.answers import CONTEXT, Answer, MemoryUpdate, unused_owners

MAX_OWNERS = 65536


class Owners:
    """Each pair of a cache salt and a LoRA gets a number of 43 bits, which no other pair gets."""

    def __init__(self) -> None:
        self.numbers: OrderedDict[bytes, int] = OrderedDict()
        self.unused = unused_owners()

    def of(self, request: Request) -> int:
        if is_private(request):  # what its grammar allowed is filed under a number of its own
            return next(self.unused)
        lora = request.lora_request
        adapter = lora and (lora.lora_name, lora.lora_int_id, lora.lora_path)
        key = hashlib.sha256(ascii((request.cache_salt or None, adapter)).encode()).digest()
        self.numbers[key] = number = self.numbers.pop(key, None) or next(self.unused)
        if len(self.numbers) > MAX_OWNERS:
            self.numbers.popitem(last=False)  # whose answers nobody can reach from now on
        return number


class Collector:
    def __init__(self, requests: Mapping[str, Request]) -> None:
        self.requests, self.owners = requests, Owners()
        # The scheduler drops a request before it reports the end.
        self.started: dict[str, tuple[int, Request]] = {}
        self.unsent: list[Answer] = []

    def collect(self, step: SchedulerOutput) -> MemoryUpdate | None:
        # Aborted requests count too, since that is how vLLM ends one at a stop string.
        for name in sorted(step.finished_req_ids & self.started.keys()):
            owner, request = self.started.pop(name)
            if request.num_output_tokens:
                start = request.num_prompt_tokens - CONTEXT
                tokens = [*[-1] * -start, *request.all_token_ids[max(start, 0) :]]
                self.unsent.append(Answer(owner, tokens))
        owners = {}
        for new in step.scheduled_new_reqs:
            request = self.requests[new.req_id]
            owners[new.req_id] = owner = self.owners.of(request)
            if not is_private(request):
                self.started[new.req_id] = (owner, request)
        # A step with no tokens does not reach the ranks' hooks.
        if not (step.total_num_scheduled_tokens and (owners or self.unsent)):
            return None
        answers, self.unsent = self.unsent, []
        return MemoryUpdate(owners, answers)
