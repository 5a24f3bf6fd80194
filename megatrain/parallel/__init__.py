"""The kinds of parallelism, one to a package. They do not import each other."""
