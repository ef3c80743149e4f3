"""A suite and a judge give results. This package gets them, stores them and compares them."""
