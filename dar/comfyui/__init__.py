"""DAR and steering as ComfyUI nodes. They need only torch, NumPy and Pillow, which ComfyUI has."""

from dar.comfyui.nodes import Rebalance, SteerReference

NODE_CLASS_MAPPINGS = {"DARRebalance": Rebalance, "DARSteerReference": SteerReference}
NODE_DISPLAY_NAME_MAPPINGS = {"DARRebalance": "DAR Rebalance", "DARSteerReference": "DAR Steer Reference"}

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
