"""`make test-gpu`: the exactness tests on a GPU, then its speed at real shapes, offline and to a deadline."""
