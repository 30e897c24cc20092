"""Each module here is one command of `kimi-launch`."""
