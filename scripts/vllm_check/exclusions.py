"""The server tests that need a GPU, a model that has no stand-in, or vLLM's internals."""

FOLDER = "tests/entrypoints/e2e/openai"

# These are not even imported.
FILES = {
    "a model: gpt-oss": """
        chat_completion/test_serving_chat.py responses/test_harmony.py responses/test_mcp_tools.py
    """,
    "a model: TranslateGemma, Qwen3.5 or SmolVLM": """
        chat_completion/test_extra_content_fields.py
        chat_completion/test_response_template_parser.py test_openai_schema.py
    """,
    "a model: one that reaches Qwen2-1.5B's score on GSM8K": "correctness/test_lmeval.py",
    "internals: the tensorizer loader, or the benchmark's functions": """
        completion/test_tensorizer_entrypoint.py decisions/test_decisions_e2e.py
    """,
}

# A file alone means each of its tests, and a function each of its cases.
TESTS = {}


def of_file(name):
    return next((why for why, files in FILES.items() if name in files.split()), None)


def of_test(name):
    spellings = {name, name.partition("[")[0], name.partition("::")[0]}
    return next((why for why, tests in TESTS.items() if spellings & set(tests.split())), None)
