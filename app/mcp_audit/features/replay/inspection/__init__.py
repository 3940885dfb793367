"""Lists a live server's tools and calls them, with the client that replay uses. All of it is recorded."""
