"""The built-in plugins. They use the public API in `kcli.api` and nothing else of the toolkit."""
