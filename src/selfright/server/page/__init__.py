"""The live page at /, and the API's reference at /docs."""
