"""The peers: other implementations of the work that gramfit does."""
