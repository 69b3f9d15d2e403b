"""The template and its workers, and the channel to them."""
