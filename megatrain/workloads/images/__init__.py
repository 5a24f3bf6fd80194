"""Images from files, and their augmentation."""
