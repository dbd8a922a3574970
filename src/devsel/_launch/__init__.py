"""Starting processes under a `Launch`, and looking after them: commands, pools and `on`."""
