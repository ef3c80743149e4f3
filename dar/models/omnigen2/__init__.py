"""OmniGen2 on current libraries, from the official checkpoint's files."""

from dar.models.omnigen2.loading import HUB_FILES, load_omnigen2

__all__ = ["HUB_FILES", "load_omnigen2"]
