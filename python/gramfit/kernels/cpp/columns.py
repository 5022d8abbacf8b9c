"""The C++ readers of frame columns. See kernels.compiled_protocol.CompiledColumns."""

from gramfit._cpp import columns as compiled

encode_array = compiled.encode_array
encode_text = compiled.encode_text
read_columns = compiled.read_columns
