"""Reads PEFT's LoRA adapters."""
