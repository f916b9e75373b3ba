"""The server tests that need a GPU, a model that has no stand-in, or vLLM's internals."""

import re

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

# Why -> file -> its tests, less "test_". A function stands for all its cases; * for any text.
TESTS = {
    "a model: one that thinks before it answers": {
        "chat_completion/test_completion_with_function_calling.py": """
            function_tool_use[*-True-*-*-Qwen*
        """,
        "chat_completion/test_include_reasoning.py": """
            include_reasoning_true_* *reasoning_tokens_in_usage default_includes_reasoning
            include_reasoning_false_structured_output
        """,
        "chat_completion/test_thinking_token_budget.py": """
            thinking_token_budget_limits_* thinking_token_budget_responses_api
        """,
        "responses/test_basic.py": "simple_input",
        "responses/test_function_call.py": "function_tool_use",
        "responses/test_parsable_context.py": """
            reasoning_and_function_items function_call_first_turn mcp_tool_call
        """,
        "responses/test_simple.py": "reasoning_item *streaming_reasoning_tokens_e2e",
    },
    "a model: one that gets the answer right": {
        "chat_completion/test_chat.py": "complex_message_content response_format_json_schema",
        "responses/test_basic.py": "instructions chat agent_message_input",
    },
    "a model: one that chooses to call a tool": {
        "chat_completion/test_completion_with_function_calling.py": "function_tool_use[*auto*",
        "responses/test_function_call.py": "function_calling_with_streaming_expected_arguments",
    },
    "a model: the very one, for its tokens or logprobs": {
        "chat_completion/test_chat.py": "single_chat_session more_than_one_prompt_logprobs_chat",
        "completion/test_completion.py": "top_logprobs_keep_sampled_entry_on_string_collision*",
    },
    "a model: SmolVLM": {
        "chat_completion/test_chat_completion_with_prompt_embeds.py": "prompt_embeds_with_image",
    },
}


def of_file(name):
    return next((why for why, files in FILES.items() if name in files.split()), None)


def of_test(name):
    file, _, test = name.partition("::test_")
    for why, files in TESTS.items():
        for pattern in files.get(file, "").split():
            if re.fullmatch(re.escape(pattern).replace(r"\*", ".*") + r"(\[.*)?", test):
                return why
    return None
