"""The blocks that models are made of, and the wirings that join them."""
