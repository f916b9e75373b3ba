"""What programs written for vLLM import, and the means to answer `import vllm` on request."""

VLLM_VERSION = "0.36.0"  # whose names these are
