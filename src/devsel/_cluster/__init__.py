"""What launchers and schedulers tell a process through its environment."""
