"""`make bench ARGS=--ranks`: a layer on several ranks."""
