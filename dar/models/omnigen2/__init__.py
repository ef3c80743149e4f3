"""OmniGen2 (VectorSpaceLab/OmniGen2), from the official checkpoint's files."""
