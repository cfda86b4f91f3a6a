"""The call `tide(port="Leith")` in each format of SGLang's tool-call parsers that they do not state."""

ARGUMENTS = '{"port": "Leith"}'
_JSON = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
_PAIR = "<arg_key>port</arg_key>\n<arg_value>Leith</arg_value>\n"
_FUNCTION = "<function=tide>\n<parameter=port>\nLeith\n</parameter>\n</function>"


def _invoke(space="", more=""):
    parameter = f'<{space}parameter name="port"{more}>Leith</{space}parameter>'
    return f'<{space}invoke name="tide">\n{parameter}\n</{space}invoke>'


_BODIES = [_JSON, f"[{_JSON}]", f"tide\n{_PAIR}", f"\n{_FUNCTION}\n", '[tide(port="Leith")]']
_WHOLE = [
    f"<call>{_JSON}</call>",
    *(f"<tool_call>{body}</tool_call>" for body in (*_BODIES, "tide" + _PAIR.replace("\n", ""))),
    "<tool_call><function=tide><parameter=port>Leith</parameter></function></tool_call>",
    f"<tool_calls><tool_call>tide<tool_sep>{_PAIR}</tool_call></tool_calls>",
    f"<zyphra_tool_call>\n{_FUNCTION}\n</zyphra_tool_call>",
    *(f"<{maker}:tool_call>\n{_invoke()}\n</{maker}:tool_call>" for maker in ("minimax", "ernie")),
    "]<]minimax[>[".join(
        ["", "<tool_call>", '<invoke name="tide">', "<port>Leith", "</port>", "</invoke>", "</tool_call>"]
    ),
    "<｜GCML｜tool_calls>" + _invoke("｜GCML｜", ' string="true"') + "</｜GCML｜tool_calls>",
    "<|eom|><|start|>assistant to=tide<|message|>"
    f"<atem:function_calls>\n{_invoke('atem:')}\n</atem:function_calls>",
    f"<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜>{_invoke('steptml:')}<｜tool_call_end｜>"
    "<｜tool_calls_end｜>",
    "<|start|>assistant<|channel|>commentary to=functions.tide<|constrain|>json"
    f"<|message|>{ARGUMENTS}<|call|>",
    " to=tide<|channel|>analysis <|constrain|>xml<|message|>"
    '<rfl:parameter name="port">\nLeith\n</rfl:parameter><|call|>',
    '<|open|>tools<|sep|><|open|>call tool="tide" index="1"<|sep|><|open|>argument key="port" '
    'type="string"<|sep|>Leith<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
    '<function name="tide"><param name="port">Leith</param></function>',
    '<|tool_call>call:tide{port:<|"|>Leith<|"|>}<tool_call|>',
    f"<|function_call|>{_JSON}",
]


def calls_to_try(detector):
    try:
        frame = detector.structure_info()("tide")
        call = frame.begin + ARGUMENTS + frame.end
        yield from (call, detector.bot_token + call + detector.eot_token)
    except (NotImplementedError, TypeError):
        pass
    yield from (f"{detector.bot_token}{body}{detector.eot_token}" for body in _BODIES)
    yield from _WHOLE
