"""The public functions: keywords in, a pipeline call, a result out."""
