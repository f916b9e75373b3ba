"""vLLM's path to LoRARequest."""
