"""What tells builds apart, for a stream or a job that one begins and another carries on."""

# It goes up with each change that gives a seeded request other tokens, even within one version.
RESULTS_REVISION = 4
