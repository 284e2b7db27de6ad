"""Hands out what a running sequence needs: one allocator for each kind of memory."""
