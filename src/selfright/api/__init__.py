"""What a Python program calls: LLM, AsyncLLM and beam search."""
