"""Tables, the Markdown page and plots, from rows and checks."""
