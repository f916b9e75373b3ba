"""The worker process: it schedules sequences, runs the model and samples. It is disposable."""
