"""These modules race a deployment against llama.cpp's server. `beside_llama_cpp.py` is their command."""
