"""A file for each host. It says where the tokens are, and where the queries and keys pass."""
