"""The `reblock` and `sparse` plugins, and the video that both take."""
