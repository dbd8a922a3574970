"""What the operating system shows this process."""
