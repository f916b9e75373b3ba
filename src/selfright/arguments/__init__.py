"""Options, from a command line, a YAML file, keywords or the environment, to an EngineConfig."""
