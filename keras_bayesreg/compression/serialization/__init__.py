"""The `.kbr` file format, which entropy-codes quantized weights."""
