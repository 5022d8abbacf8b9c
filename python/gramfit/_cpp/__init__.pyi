"""The compiled core. Use it through gramfit.kernels.cpp."""
