"""From a chat's messages and tools to its prompt, and to the rules for its reply."""
