"""Copy this file into ComfyUI's custom_nodes folder. docs/comfyui.md has the steps."""

from dar.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
