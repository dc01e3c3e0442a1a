"""`make bench ARGS=--transformers`: blocks and a whole model, as transformers runs them."""
