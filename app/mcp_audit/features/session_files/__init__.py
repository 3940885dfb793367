"""Session files, mcpsnoop logs and HAR archives, read into a temporary record or imported into the user's."""
