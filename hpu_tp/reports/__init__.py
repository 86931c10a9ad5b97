"""Terminal, HTML and Perfetto views of results."""
