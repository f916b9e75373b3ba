"""The native back end: a forward pass is recorded once, and C++ replays it at each step."""
