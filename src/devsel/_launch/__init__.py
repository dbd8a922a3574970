"""Starting, forking and supervising processes under a `Launch`."""
