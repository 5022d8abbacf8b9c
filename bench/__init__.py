"""Times gramfit beside its peers. Run `python -m bench --help`."""
