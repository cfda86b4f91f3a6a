"""One streamed question with a tool, for each of SGLang's routes that parse a reply."""

QUESTION = [{"role": "user", "content": "When?"}]
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
_COMMON = {"model": "any", "stream": True, "temperature": 0}
BODIES = {
    "/v1/chat/completions": {
        **_COMMON,
        "messages": QUESTION,
        "max_tokens": 200,
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}],
    },
    "/v1/messages": {
        **_COMMON,
        "messages": QUESTION,
        "max_tokens": 200,
        "tools": [{"name": "tide", "input_schema": SCHEMA}],
    },
    "/v1/responses": {
        **_COMMON,
        "input": QUESTION,
        "max_output_tokens": 200,
        "tools": [{"type": "function", "name": "tide", "parameters": SCHEMA}],
    },
}
