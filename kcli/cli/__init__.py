"""The `kcli` command. These modules parse and print, and import torch only once a command runs."""
