"""OpenAI's Responses API, mapped to the one chat request and event stream."""
