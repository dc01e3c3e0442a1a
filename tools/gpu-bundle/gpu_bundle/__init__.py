"""Tests and times the compiler on a GPU host, from the archive of `make gpu-bundle`."""
