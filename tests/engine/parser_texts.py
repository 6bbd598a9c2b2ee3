"""A tokenizer that knows the markers of all vLLM's parsers, and a text that each of them reads."""

import re
from pathlib import Path

import transformers
import vllm
import xgrammar
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Tromsø"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "weather", "parameters": SCHEMA, "strict": True}
_JSON = '{"name": "weather", "arguments": {"city": "Tromsø"}}'
_PYTHON = 'weather(city="Tromsø")'
_QWEN = "<function=weather>\n<parameter=city>\nTromsø\n</parameter>\n</function>"
_PAIR = "<arg_key>city</arg_key><arg_value>Tromsø</arg_value>"
_INVOKE = '<{0}invoke name="weather"><{0}parameter name="city">Tromsø</{0}parameter></{0}invoke>'
_MUSE = (
    "to=self<|message|>Hm.<|eom|><|start|>assistant to=weather<|message|><atem:function_calls>"
    f"{_INVOKE.format('atem:')}</atem:function_calls><|eot|>"
)
# For the tool parsers that have no grammar of their own.
_CALLS = {
    "apertus": '<|tools_prefix|>[{"weather": {"city": "Tromsø"}}]<|tools_suffix|>',
    **dict.fromkeys(
        ["cohere_command3", "cohere_command4"],
        '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "weather", "parameters": {}}]'
        "<|END_ACTION|>",
    ),
    **dict.fromkeys(["beam", "hf"], f"<tool_call>{_JSON}</tool_call>"),
    "dots": f"<dots_function_call>{_INVOKE.format('')}</dots_function_call>",
    "ergo": f"<ctrl2><ctrl3>{_JSON}<ctrl4>",
    "functiongemma": "<start_function_call>call:weather{city:<escape>Tromsø<escape>}"
    "<end_function_call>",
    "gemma4": '<|tool_call>call:weather{city:<|"|>Tromsø<|"|>}<tool_call|>',
    "gigachat3": f"<|function_call|>{_JSON}",
    "granite": f"<|tool_call|> [{_JSON}]",
    "granite-20b-fc": f"<function_call> {_JSON}",
    "hunyuan_a13b": f"<tool_calls>[{_JSON}]</tool_calls>",
    "hy_v3": f"<tool_calls><tool_call>weather<tool_sep>{_PAIR}</tool_call></tool_calls>",
    "inkling": f"<|content_invoke_tool_json|>{_JSON.replace('arguments', 'args')}<|end_message|>",
    "internlm": f"<|action_start|><|plugin|>{_JSON}<|action_end|>",
    "k2_horizon": f"<ifm|tool_calls><ifm|tool_call>weather{re.sub('arg_', 'ifm|arg_', _PAIR)}"
    "</ifm|tool_call></ifm|tool_calls>",
    "lfm2": f"<|tool_call_start|>[{_PYTHON}]<|tool_call_end|>",
    "minicpm5": '<function name="weather"><param name="city">Tromsø</param></function>',
    "minimax_m3": "]<]minimax[>[".join(
        ["", "<tool_call>", '<invoke name="weather">', "<city>Tromsø", "</city>", "</invoke>"]
    ),
    "mistral": f"[TOOL_CALLS] [{_JSON}]",
    "olmo3": f"<function_calls>{_PYTHON}</function_calls>",
    "phi4_mini_json": f"functools[{_JSON}]",
    "poolside_v1": f"<tool_call>weather\n{_PAIR}</tool_call>",
    "seed_oss": f"<seed:tool_call>\n{_QWEN}\n</seed:tool_call>",
    "step3": "<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜>"  # noqa: RUF001
    f"{_INVOKE.format('steptml:')}<｜tool_call_end｜><｜tool_calls_end｜>",  # noqa: RUF001
    "xlam": f"[{_JSON}]",
    **dict.fromkeys(["llama4_pythonic", "pythonic"], f"[{_PYTHON}]"),
    **dict.fromkeys(["muse", "muse_glimmer", "musespark"], _MUSE),
    **dict.fromkeys(["zaya", "zaya_xml"], f"<zyphra_tool_call>\n{_QWEN}\n</zyphra_tool_call>"),
}
# For the reasoning parsers that do not name their markers.
_THOUGHTS = {
    "granite": "Here is my thought process: Hm. Here is my response: Rain.",
    "mistral": "[THINK]Hm.[/THINK]Rain.",
    **dict.fromkeys(["muse", "muse_glimmer", "musespark"], _MUSE),
}
# What the parsers `hf` and `beam` read from a checkpoint's tokenizer.
_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}
_MARKER = re.compile(r"""(?<=")(?:<[^\s<>()\\*{}=?]{2,40}>|\[/?[A-Z_]{3,}\])(?=")""")
_WORDS = ["weather", "city", "name", "arguments", "parameter", "function", "Troms", "think"]
_WORDS += ["</tool_calls>", "<tool_sep>", "Ġ</", "</"]  # some parsers look these up


def save_tokenizer(folder):
    """Its tokens are bytes, a few words, and each string in the parsers that looks like a tag."""
    sources = [
        path.read_text()
        for package in ("parser", "reasoning", "tool_parsers")
        for path in (Path(vllm.__file__).parent / package).rglob("*.py")
    ]
    markers = {marker for text in sources for marker in _MARKER.findall(text)}
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: n for n, each in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in sorted(markers) + _WORDS])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<eos>",
        response_template=_TEMPLATE,
        chat_template="{{ messages[-1].content }}",
    ).save_pretrained(folder)
    return str(folder)


def thought_for(name, tokenizer):
    parser = ReasoningParserManager.get_reasoning_parser(name)(tokenizer)
    start, end = parser.reasoning_start_str or "<think>", parser.reasoning_end_str or "</think>"
    return _THOUGHTS.get(name, f"{start}Hm, Tromsø.{end}Rain.")


def call_for(name, tokenizer):
    """Unless one is listed, this is a call that the parser's grammar for strict tools allows."""
    if name in _CALLS:
        return _CALLS[name]
    tools = [{"type": "function", "function": TOOL}]
    request = ChatCompletionRequest(messages=[], tools=tools, tool_choice="required")
    parser = ToolParserManager.get_tool_parser(name)(tokenizer, request.tools)
    tag = parser.get_structural_tag(request)
    return spell(tag.model_dump()["format"]) if tag else f"<tool_call>\n{_JSON}\n</tool_call>"


def spell(part):
    match part["type"]:
        case "const_string":
            return part["value"]
        case "sequence":
            return "".join(map(spell, part["elements"]))
        case "or":
            return spell(part["elements"][0])
        case "tag":
            ends = part["end"] if isinstance(part["end"], list) else [part["end"]]
            return spell_edge(part["begin"]) + spell(part["content"]) + spell_edge(ends[0])
        case "triggered_tags" | "tags_with_separator" | "token_triggered_tags":
            return spell(part["tags"][0])
        case "plus" | "repeat" | "star" | "optional":
            return spell(part["content"])
        case "any_text" | "any_tokens":
            return ""
    return force(part)


def spell_edge(edge):
    return edge if isinstance(edge, str) else edge["token"]


def force(part):
    """Follow the text that a grammar forces. Where it offers a choice, take a visible character."""
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]))
    grammar = compiler.compile_structural_tag({"type": "structural_tag", "format": part})
    matcher, text = xgrammar.GrammarMatcher(grammar, terminate_without_stop_token=True), ""
    choices = ["Tromsø", *map(chr, range(33, 127)), " ", "\n"]
    while not matcher.is_terminated() and len(text) < 200:
        forced = matcher.find_jump_forward_string()
        text += next(each for each in [forced, *choices] if each and matcher.accept_string(each))
    return text
