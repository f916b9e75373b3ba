"""Anthropic's Messages API, mapped to the one chat request and event stream."""
