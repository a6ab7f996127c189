"""Records, images, text, settings and errors."""
