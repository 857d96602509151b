"""What every command builds on: cases, plugins, providers, the machine and errors."""
