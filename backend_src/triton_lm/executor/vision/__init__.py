"""Turns an image into the vectors that a text model takes in place of its tokens' embeddings."""
