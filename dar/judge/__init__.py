"""Asking an OpenAI-compatible server about pictures, with retries and saved replies. Knows no suite."""
