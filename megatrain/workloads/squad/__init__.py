"""SQuAD's files, the windows that a model reads, and the answers that come out."""
