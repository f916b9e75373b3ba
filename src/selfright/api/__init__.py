"""What a Python program calls: LLM, AsyncLLM, LLMEngine and beam search."""
