"""A plan, its stored form, and handing it to a process."""
