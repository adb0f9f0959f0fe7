"""KataGo's C++ engine: running it, playing games with it, and reading and writing its model files."""
