"""Shows results to people, in a terminal or as an HTML page."""
