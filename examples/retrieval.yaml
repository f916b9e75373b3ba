# The models of examples/retrieval.py, on one port: selfright serve --config examples/retrieval.yaml
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served-model-name: chat
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embed
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served-model-name: rerank
  - model: openai/whisper-tiny
    served-model-name: speech
