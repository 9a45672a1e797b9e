"""From scenes to what a network reads: crops, their augmentation, and padded batches."""
