"""Recordings from files, in batches of about equal size, with masks."""
