"""Combining values over the ranks, through torch's store."""
