"""The process that users talk to: it keeps the journal, and supervises a disposable worker."""
