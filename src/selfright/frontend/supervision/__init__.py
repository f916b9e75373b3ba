"""Keeps requests alive: the journal, replicas, routing, and the causes of workers' deaths."""
