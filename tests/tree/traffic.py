"""Random mixes of the requests that a server gets, and a driver that staggers and aborts them."""

import json
from dataclasses import dataclass
from pathlib import Path

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from tests.models import VOCABULARY

MAX_MODEL_LEN = 80
PARSERS = Path(__file__).with_name("reasoners.py")
THINKING = {"reasoning_config": {"reasoning_start_str": "a", "reasoning_end_str": "g"}}
SCHEMA = {  # for the tokenizer that can write JSON
    "type": "object",
    "properties": {"a": {"type": "string", "pattern": "^[abg]{4,8}$"}},
    "required": ["a"],
    "additionalProperties": False,
}
LETTERS = 'ab{}":g'  # of that tokenizer
BACKENDS = ("xgrammar", "guidance", "outlines")
WITHOUT_A = {"regex": '([b{][}":g])+'}  # so that it starts no more reasoning

# Each forces more text than any memory holds, or than a step has time to read.
ENDLESS = [
    {"grammar": 'root ::= item\nitem ::= "ab:" item'},
    {"json": {"type": "string", "pattern": "^a{100000000}$"}},
    {"regex": "a{5000000}"},
]


def grammars(backend):
    """Each kind that the backend takes. A forced tool call is a schema, and a strict one a tag."""
    kinds = [WITHOUT_A, {"json": SCHEMA}, {"choice": ["abba", "ab:g", "{gag}", "b"]}]
    if backend != "outlines":
        call = {"begin": "{:", "schema": SCHEMA, "end": "}"}
        kinds.append({"structural_tag": json.dumps({"structures": [call], "triggers": ["{:"]})})
        kinds.append({"grammar": 'root ::= "{" root "}" | "a" root | "b"'})
    if backend == "guidance":  # which cannot roll this one back
        kinds.append({"grammar": 'start: word "g" word\nword[max_tokens=3]: /[ab]+/'})
    return kinds


def constrained(models, backend="xgrammar", reasoner="Letters"):
    """An engine's arguments, for the requests that `random_request` makes."""
    parser = {"reasoning_parser": reasoner, "reasoning_parser_plugin": str(PARSERS)}
    return THINKING | {
        "tokenizer": models.json_tokenizer,
        "structured_outputs_config": {"backend": backend} | parser,
    }


@dataclass
class Request:
    prompt: list
    options: dict  # for SamplingParams, which an engine changes in place
    delay: int = 0  # steps after the request before it
    lifetime: int | None = None  # steps until it is aborted
    adapter: object = None
    salt: str | None = None


def random_request(generator, shared_prefix, adapter=None, backend="xgrammar"):
    def tokens(count):
        return generator.choices(range(VOCABULARY), k=count)

    def text(length):
        return "".join(generator.choices(LETTERS, k=length))

    features = [
        {"top_k": generator.randint(1, 5)},
        {"top_p": generator.uniform(0.5, 1)},
        {"min_p": generator.uniform(0, 0.3)},
        {"logit_bias": {tokens(1)[0]: generator.uniform(-3, 3)}},
        {"stop_token_ids": tokens(1), "min_tokens": generator.randint(0, 4)},
        {"stop": [text(2)]},
        {"logprobs": 3},
        {"prompt_logprobs": 1},
        {"repetition_penalty": 1.3},
        {"presence_penalty": 0.8, "frequency_penalty": 0.3},
        {"output_kind": RequestOutputKind.DELTA},
    ]
    budget = {"thinking_token_budget": generator.randint(0, 3)}
    grammar = StructuredOutputsParams(**generator.choice(grammars(backend)))
    constraints = [
        budget,
        {"bad_words": [text(2), text(3)]},
        budget | {"structured_outputs": StructuredOutputsParams(**WITHOUT_A)},
        *[{"structured_outputs": grammar}] * 3,
    ]
    options = {
        "temperature": generator.choice([0, 0, 0.6, 1, 1.5]),
        "seed": generator.getrandbits(31),
        "max_tokens": generator.randint(4, 16),
    }
    for feature in generator.sample(features, generator.randint(0, 4)):
        options |= feature
    if generator.random() < 0.5:
        options |= generator.choice(constraints)
    if "structured_outputs" in options:  # a grammar may need the stop token, and fail without it
        options.pop("stop_token_ids", None)
    if options["temperature"] and generator.random() < 0.1:
        options["n"] = 2

    prompt = shared_prefix[: generator.choice([0, 0, 16, 32])] + tokens(generator.randint(1, 14))
    if generator.random() < 0.1:
        prompt += tokens(MAX_MODEL_LEN - generator.randint(1, 10) - len(prompt))
    lifetime = generator.randint(1, 6) if generator.random() < 0.1 else None
    delay = generator.choice([0, 0, 1])
    return Request(prompt, options, delay, lifetime, generator.choice([None, adapter]))


def serve(engine, requests):
    """The result of each request that is never aborted, by its index."""
    results, aborts, waiting = {}, {}, list(enumerate(requests))
    step = last_arrival = 0
    while waiting or engine.has_unfinished_requests():
        while waiting and step >= last_arrival + waiting[0][1].delay:
            (index, request), last_arrival = waiting.pop(0), step
            params = SamplingParams(**request.options).clone()
            prompt = {"prompt_token_ids": request.prompt}
            prompt |= {"cache_salt": request.salt} if request.salt else {}
            engine.add_request(str(index), prompt, params, lora_request=request.adapter)
            if request.lifetime:
                aborts.setdefault(step + request.lifetime, []).append(str(index))
        engine.abort_request(aborts.pop(step, []))
        for result in engine.step() if engine.has_unfinished_requests() else []:
            request = requests[index := int(result.request_id)]
            is_streamed = request.options.get("output_kind") == RequestOutputKind.DELTA
            if results.setdefault(index, result) is not result:
                results[index].add(result, aggregate=is_streamed)
        step += 1
    return {key: _summary(each) for key, each in results.items() if not requests[key].lifetime}


def _summary(result):
    """Flat, so that one approximate comparison covers it."""
    summary = _logprobs("prompt", result.prompt_logprobs)
    for output in result.outputs:
        ending = (list(output.token_ids), output.text, output.finish_reason, output.stop_reason)
        summary |= {f"sample {output.index}": repr(ending)}
        summary |= _logprobs(f"sample {output.index}", output.logprobs)
    return summary


def _logprobs(name, steps):
    return {
        f"{name}, position {position}, token {token}": entry.logprob
        for position, step in enumerate(steps or [])
        for token, entry in (step or {}).items()
    }
