"""What a job is: its keys, its file, and the plugin files that it names."""
