"""What the operating system shows this process. Nothing here knows of selections."""
