"""Several servers: reaching them over ssh, and finding the one that has room for a job."""

SERVE = "--serve"  # Before a command line, it makes devsel the agent of a client.
