"""Routes for those who run the server: probes, metrics, adapters, scaling and the schema."""
