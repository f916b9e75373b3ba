"""What `selfright bench` measures with: prompts, an HTTP load generator, summaries and plots."""
