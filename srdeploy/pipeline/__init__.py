"""The steps from a model to a checked engine, as the Python API offers them."""
