"""OpenAI's Files and Batches API, and the lines of a batch file, which `run-batch` reads too."""
