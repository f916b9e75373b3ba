"""Tokens that mark tool calls and thinking. Vocabularies may call them special; we treat them as
text, so that parsers can see them and grammars can spell them whatever the vocabulary."""

THINK_START = "<think>"
THINK_END = "</think>"

DEEPSEEK_CALLS_BEGIN = "<｜tool▁calls▁begin｜>"  # noqa: RUF001
DEEPSEEK_CALLS_END = "<｜tool▁calls▁end｜>"  # noqa: RUF001
DEEPSEEK_CALL_BEGIN = "<｜tool▁call▁begin｜>"  # noqa: RUF001
DEEPSEEK_CALL_END = "<｜tool▁call▁end｜>"  # noqa: RUF001
DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"  # noqa: RUF001

TOOL_CALL_START = "<tool_call>"
TOOL_CALL_END = "</tool_call>"

MISTRAL_CALLS = "[TOOL_CALLS]"
MISTRAL_ARGUMENTS = "[ARGS]"
MISTRAL_CALL_ID = "[CALL_ID]"

PYTHON_TAG = "<|python_tag|>"
PYTHON_START = "<|python_start|>"
PYTHON_END = "<|python_end|>"

MARKERS = (
    THINK_START,
    THINK_END,
    DEEPSEEK_CALLS_BEGIN,
    DEEPSEEK_CALLS_END,
    DEEPSEEK_CALL_BEGIN,
    DEEPSEEK_CALL_END,
    DEEPSEEK_SEPARATOR,
    TOOL_CALL_START,
    TOOL_CALL_END,
    MISTRAL_CALLS,
    MISTRAL_ARGUMENTS,
    MISTRAL_CALL_ID,
    PYTHON_TAG,
    PYTHON_START,
    PYTHON_END,
)
