"""Data sets, their cache, and the crops and batches cut from them."""
