"""What the user has set: the options of a call, and the configuration file."""
