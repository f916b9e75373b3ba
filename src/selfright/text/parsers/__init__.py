"""Splits a model's reply into reasoning, content and tool calls, streamed or whole alike."""
