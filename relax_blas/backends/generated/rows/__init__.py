"""The row kernel, for sm_80 and later. It does not use CUTLASS."""
