"""Decides what each step computes. It knows token ids, and neither text nor torch."""
