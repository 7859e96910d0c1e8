"""Running an engine on pictures of any size."""
