"""OmniGen2 on current libraries, from the official checkpoint's files."""
